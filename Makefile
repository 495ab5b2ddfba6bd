GO ?= go
BINDIR ?= bin
PREFIX ?= /usr
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
# Tools for the tests, the demo and the linters are kept here, and nowhere else.
export GPUGUARD_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuguard

# The shim and the hook must be static, and nothing needs cgo.
export CGO_ENABLED := 0

LDFLAGS := -s -w -X github.com/gpuguard/gpuguard/internal/version.Version=$(VERSION)
TOOLS := integration/tools/install.sh

.PHONY: build install test unit integration tools demo lint generate clean

build:
	$(GO) build -ldflags '$(LDFLAGS)' -o '$(BINDIR)/' ./cmd/gpuguard ./cmd/gpuguard-hook
	$(GO) build -tags no_grpc -ldflags '$(LDFLAGS) -X github.com/containerd/containerd/v2/version.Version=$(VERSION)' \
		-o '$(BINDIR)/' ./cmd/containerd-shim-gpuguard-v2

install: build
	install -D -t '$(DESTDIR)$(PREFIX)/bin' '$(BINDIR)/gpuguard' '$(BINDIR)/gpuguard-hook' '$(BINDIR)/containerd-shim-gpuguard-v2'
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib/systemd/system' packaging/systemd/*.service

test: unit integration

unit:
	$(GO) test $$($(GO) list ./... | grep -v /integration/e2e/)

# Outside CI, a tool that cannot be had makes the tests that need it skip and say so.
integration:
	$(TOOLS) node || [ -z "$$CI" ]
	$(GO) test -count=1 -timeout=20m -v ./integration/e2e/...

tools:
	$(TOOLS) node

demo: tools
	@$(GO) build -o '$(GPUGUARD_CACHE)/demo' ./integration/demo
	@'$(GPUGUARD_CACHE)/demo'

# golangci-lint caches absolute paths, and misreports when they are another checkout's.
lint: export GOLANGCI_LINT_CACHE := $(GPUGUARD_CACHE)/lint$(CURDIR)
lint:
	$(TOOLS) lint
	$(GO) vet ./...
	'$(GPUGUARD_CACHE)/bin/golangci-lint' run ./...
	'$(GPUGUARD_CACHE)/bin/shellcheck' .ci/run $(TOOLS)

# Needs protoc, from Debian's protobuf-compiler.
generate:
	GOBIN='$(GPUGUARD_CACHE)/bin' $(GO) install google.golang.org/protobuf/cmd/protoc-gen-go github.com/containerd/ttrpc/cmd/protoc-gen-go-ttrpc
	PATH='$(GPUGUARD_CACHE)/bin':"$$PATH" protoc --go_out=paths=source_relative:. --go-ttrpc_out=paths=source_relative:. internal/api/v1/control.proto

clean:
	rm -rf bin
