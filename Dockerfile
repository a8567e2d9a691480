# All three programs in one image. This file has not been run with a container engine.
#
#   docker build -t secateur .
#   docker run -p 127.0.0.1:4222:4222 -v secateur:/data secateur
#   docker run --rm secateur secateur play
FROM --platform=$BUILDPLATFORM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath \
      -ldflags "-s -w -X github.com/secateur/secateur/internal/cli.version=$VERSION" -o /out/ ./cmd/... \
 && mkdir /data

# The base image has the root certificates that the proxy needs, and no shell.
FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /out/ /usr/local/bin/
COPY --from=build --chown=nonroot:nonroot /data /data
VOLUME /data
EXPOSE 4222
# The embedded server requires no authentication, so publish its port only where every caller is trusted.
CMD ["worker", "--listen", "0.0.0.0:4222", "--data-dir", "/data"]
