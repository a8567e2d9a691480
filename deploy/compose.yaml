# Three NATS nodes and three workers on one host, to try the cluster's configuration.
# This file has not been run with a container engine.
#
# Make deploy/tls and export the four passwords as docs/operations.md shows, then:
#   docker compose -f deploy/compose.yaml up --build
#
# Gateways reach the pool at tls://localhost:4222,tls://localhost:4223,tls://localhost:4224.
name: secateur

x-node: &node
  image: nats:2.15
  command: [-c, /etc/secateur/cluster.conf]
  restart: unless-stopped
  secrets: [ca.pem, node.pem, node-key.pem]
  configs:
    - { source: cluster.conf, target: /etc/secateur/cluster.conf }
    - { source: roles.conf, target: /etc/secateur/roles.conf }

x-node-environment: &node-environment
  NATS_LISTEN: 0.0.0.0:4222
  NATS_ROUTE_LISTEN: 0.0.0.0:6222
  NATS_ROUTES: "[nats://nats-1:6222, nats://nats-2:6222, nats://nats-3:6222]"
  NATS_STORE_DIR: /data
  NATS_TLS_CA: /run/secrets/ca.pem
  NATS_TLS_CERT: /run/secrets/node.pem
  NATS_TLS_KEY: /run/secrets/node-key.pem
  NATS_GATEWAY_PASSWORD: ${NATS_GATEWAY_PASSWORD:?}
  NATS_WORKER_PASSWORD: ${NATS_WORKER_PASSWORD:?}
  NATS_AUDITOR_PASSWORD: ${NATS_AUDITOR_PASSWORD:?}
  NATS_SUPPORT_PASSWORD: ${NATS_SUPPORT_PASSWORD:?}
  NATS_ADMIN_PASSWORD: ${NATS_ADMIN_PASSWORD:?}

x-program: &program
  build: ..
  secrets: [ca.pem]

x-program-environment: &program-environment
  SECATEUR_NATS_URL: tls://nats-1:4222,tls://nats-2:4222,tls://nats-3:4222
  SECATEUR_NATS_TLS_CA: /run/secrets/ca.pem

services:
  nats-1:
    <<: *node
    environment: { <<: *node-environment, NATS_NODE: nats-1 }
    ports: ["127.0.0.1:4222:4222"]
    volumes: ["nats-1:/data"]
  nats-2:
    <<: *node
    environment: { <<: *node-environment, NATS_NODE: nats-2 }
    ports: ["127.0.0.1:4223:4222"]
    volumes: ["nats-2:/data"]
  nats-3:
    <<: *node
    environment: { <<: *node-environment, NATS_NODE: nats-3 }
    ports: ["127.0.0.1:4224:4222"]
    volumes: ["nats-3:/data"]

  init:
    <<: *program
    command: [secateur, init, --replicas, "3", --shards, "3"]
    # init fails until the nodes have elected a leader.
    restart: on-failure
    depends_on: [nats-1, nats-2, nats-3]
    environment:
      <<: *program-environment
      SECATEUR_NATS_USER: admin
      SECATEUR_NATS_PASSWORD: ${NATS_ADMIN_PASSWORD:?}
      SECATEUR_NATS_INBOX_PREFIX: _INBOX_admin

  worker:
    <<: *program
    command: [worker, --metrics-listen, "0.0.0.0:9464"]
    # A worker fails until init has created the streams.
    restart: unless-stopped
    depends_on: [init]
    deploy: { replicas: 3 }
    stop_grace_period: 30s
    environment:
      <<: *program-environment
      SECATEUR_NATS_USER: worker
      SECATEUR_NATS_PASSWORD: ${NATS_WORKER_PASSWORD:?}
      SECATEUR_NATS_INBOX_PREFIX: _INBOX_worker

configs:
  cluster.conf: { file: ./cluster.conf }
  roles.conf: { file: ./roles.conf }

secrets:
  ca.pem: { file: ./tls/ca.pem }
  node.pem: { file: ./tls/node.pem }
  node-key.pem: { file: ./tls/node-key.pem }

volumes:
  nats-1:
  nats-2:
  nats-3:
