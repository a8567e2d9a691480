# A trial build into dist/: goreleaser release --snapshot --clean
version: 2
project_name: secateur

builds:
  - &program
    id: secateur
    main: ./cmd/secateur
    binary: secateur
    env: [CGO_ENABLED=0]
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
    flags: [-trimpath]
    ldflags:
      - -s -w -X github.com/secateur/secateur/internal/cli.version={{ .Version }}
    mod_timestamp: "{{ .CommitTimestamp }}"
  - <<: *program
    id: worker
    main: ./cmd/worker
    binary: worker
  - <<: *program
    id: replayer
    main: ./cmd/replayer
    binary: replayer

archives:
  - formats: [tar.gz]
    format_overrides:
      - goos: windows
        formats: [zip]
    wrap_in_directory: true
    files:
      - LICENSE
      - README.md
      - CHANGELOG.md
      - nats.conf
      - docs
      - deploy
      - examples/pool

checksum:
  name_template: checksums.txt

release:
  draft: true
  github:
    owner: secateur
    name: secateur
