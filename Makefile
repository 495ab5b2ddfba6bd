GO ?= go
BINDIR ?= bin
PREFIX ?= /usr
DIST ?= dist
IMAGE ?= gpuguard-installer:$(VERSION)
SEED ?= 1
FUZZTIME ?= 2000x
# A cross build needs a native gpuguard to print the shell completion.
NATIVE_GPUGUARD ?= $(BINDIR)/gpuguard
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo devel)
# Tools for the tests, the demo and the linters are kept here, and nowhere else.
export GPUGUARD_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuguard

# gpuguard loads NVML through cgo. go-nvml wraps its deprecated calls too.
export CGO_ENABLED := 1
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations
# The shim, the hook and the verifier must be static.
STATIC := CGO_ENABLED=0
# NVML's symbols are missing until it is loaded.
LAZY := -extldflags=-Wl,-z,lazy
# With text/template the linker keeps every method, which costs the gate 6 MB of memory.
NO_TEMPLATES := grpcnotrace,urfave_cli_no_template

LDFLAGS := -s -w -X github.com/gpuguard/gpuguard/internal/version.Version=$(VERSION)
TOOLS := integration/tools/install.sh

.PHONY: build installer install package image test unit integration fuzz test-compat conformance test-faults test-vm test-torch test-gpu gpu-test-binary bench bench-shim bench-fence bench-reserve bench-checkpoint tools demo lint protoc generate check-generated clean

build:
	$(GO) build -tags $(NO_TEMPLATES) -ldflags '$(LDFLAGS) $(LAZY)' -o '$(BINDIR)/' ./cmd/gpuguard
	$(STATIC) $(GO) build -tags $(NO_TEMPLATES) -ldflags '$(LDFLAGS)' -o '$(BINDIR)/' ./cmd/gpuguard-hook ./cmd/gpuguard-verifier
	$(STATIC) $(GO) build -tags no_grpc -ldflags '$(LDFLAGS) -X github.com/containerd/containerd/v2/version.Version=$(VERSION)' \
		-o '$(BINDIR)/' ./cmd/containerd-shim-gpuguard-v2

installer:
	$(STATIC) $(GO) build -ldflags '$(LDFLAGS)' -o '$(BINDIR)/' ./cmd/gpuguard-installer

SHARE = $(DESTDIR)$(PREFIX)/share
install: build
	install -D -t '$(DESTDIR)$(PREFIX)/bin' '$(BINDIR)/gpuguard' '$(BINDIR)/gpuguard-hook' '$(BINDIR)/gpuguard-verifier' \
		'$(BINDIR)/containerd-shim-gpuguard-v2'
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/lib/systemd/system' packaging/systemd/*
	install -D -m 644 -t '$(SHARE)/gpuguard' packaging/config.toml packaging/runtimeclass.yaml packaging/prometheus/alerts.yaml
	install -D -m 644 LICENSE '$(SHARE)/doc/gpuguard/copyright'
	install -d '$(SHARE)/bash-completion/completions' '$(SHARE)/zsh/site-functions' '$(SHARE)/fish/vendor_completions.d'
	'$(NATIVE_GPUGUARD)' completion bash >'$(SHARE)/bash-completion/completions/gpuguard'
	'$(NATIVE_GPUGUARD)' completion zsh >'$(SHARE)/zsh/site-functions/_gpuguard'
	'$(NATIVE_GPUGUARD)' completion fish >'$(SHARE)/fish/vendor_completions.d/gpuguard.fish'

package:
	VERSION='$(VERSION)' DIST='$(DIST)' packaging/build.sh

image: package
	docker build --build-arg TARGETARCH="$$($(GO) env GOHOSTARCH)" --tag '$(IMAGE)' '$(DIST)/image'

test: unit fuzz integration

unit:
	$(GO) test -race $$($(GO) list ./... | grep -v -e /integration/e2e/ -e /integration/bench)

# Go fuzzes one target at a time.
fuzz:
	grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z0-9]*' . | sort | while IFS=': ' read -r file _ target; do \
		echo "$$target"; \
		$(GO) test -run='^$$' -fuzz="^$$target\$$" -fuzztime='$(FUZZTIME)' -fuzzminimizetime=5x "$$(dirname "$$file")" || exit; \
	done

# Outside CI, a tool that cannot be installed is not an error. The tests that need it skip and say so.
integration:
	$(TOOLS) node || [ -z "$$CI" ]
	$(TOOLS) fence || [ -z "$$CI" ]
	$(TOOLS) install || [ -z "$$CI" ]
	$(GO) test -count=1 -timeout=30m -v ./integration/e2e/...

SLOW := CI=true $(GO) test -tags slow -count=1 -timeout=60m -v

# The empty release stands for the current containerd.
test-compat: tools
	$(TOOLS) compat
	for release in $$(ls '$(GPUGUARD_CACHE)/compat') ''; do GPUGUARD_CONTAINERD=$$release $(SLOW) ./integration/compat || exit; done
	$(SLOW) -run=OnEachContainerd ./integration/e2e/install

conformance:
	$(TOOLS) node
	$(TOOLS) conformance
	$(SLOW) ./integration/conformance

test-faults:
	$(TOOLS) node
	$(SLOW) ./integration/faults/kubernetes -seed='$(SEED)'
	$(SLOW) ./integration/faults/cgroupv2 -seed='$(SEED)'

test-vm: tools
	$(TOOLS) vm
	CI=true GPUGUARD_VM_CGROUPS=v2 $(GO) test -tags vm -count=1 -timeout=90m -v ./integration/vm
	CI=true GPUGUARD_VM_CGROUPS=v1 $(GO) test -tags vm -count=1 -timeout=90m -v ./integration/vm
	CI=true GPUGUARD_VM_CGROUPS=v2 $(GO) test -tags vm -count=1 -timeout=90m -v ./integration/vm/power
	CI=true GPUGUARD_VM_CGROUPS=v2 $(GO) test -tags vm -count=1 -timeout=90m -v ./integration/vm/install

test-torch:
	$(TOOLS) node
	$(TOOLS) torch
	CI=true $(GO) test -tags torch -count=1 -timeout=30m -v ./integration/torch

# The binary needs no Go, and can be copied to a host that has a driver.
gpu-test-binary:
	$(GO) test -c -tags gpu -ldflags '-s -w $(LAZY)' -o '$(BINDIR)/gpuguard-gpu.test' ./integration/gpu

test-gpu: gpu-test-binary
	@if command -v nvidia-smi >/dev/null; then '$(BINDIR)/gpuguard-gpu.test' -test.v; \
	else echo 'No nvidia-smi here, so nothing was tested. Run $(BINDIR)/gpuguard-gpu.test -test.v as root on a host with GPUs.'; fi

BENCH := $(GO) test -count=1 -run='^$$' -timeout=60m

bench: bench-shim bench-fence bench-reserve bench-checkpoint

bench-shim:
	$(TOOLS) node
	$(TOOLS) fence
	$(BENCH) -bench=Container -benchtime=300x ./integration/bench/shim
	$(BENCH) -bench=Pod -benchtime=150x ./integration/bench/shim
	$(BENCH) -bench=Memory -benchtime=1x ./integration/bench/shim

bench-fence:
	$(TOOLS) node
	$(BENCH) -bench=. -benchtime=600x ./integration/bench/fence

bench-reserve:
	$(TOOLS) node
	$(TOOLS) corpus
	$(BENCH) -bench='Estimate|Memory' -benchtime=1x ./integration/bench/reserve
	$(BENCH) -bench=Calls -benchtime=5000x ./integration/bench/reserve
	$(BENCH) -bench='LargePull|Refusal|Layers' -benchtime=20x ./integration/bench/reserve

bench-checkpoint:
	$(TOOLS) node
	$(BENCH) -bench=. -benchtime=10x ./integration/bench/checkpoint

tools:
	$(TOOLS) node
	$(TOOLS) fence
	$(TOOLS) install

demo:
	$(TOOLS) node
	@$(GO) build -o '$(GPUGUARD_CACHE)/demo' ./integration/demo
	@'$(GPUGUARD_CACHE)/demo'

# golangci-lint caches absolute paths, and misreports when they are another checkout's.
lint: export GOLANGCI_LINT_CACHE := $(GPUGUARD_CACHE)/lint$(CURDIR)
lint: check-generated
	$(TOOLS) lint
	$(GO) vet -tags vm,gpu,torch,slow ./...
	$(STATIC) $(GO) vet ./cmd/...
	'$(GPUGUARD_CACHE)/bin/golangci-lint' run ./...
	'$(GPUGUARD_CACHE)/bin/shellcheck' .ci/run integration/tools/*.sh recipes/*.sh packaging/*.sh packaging/scripts/*.sh
	'$(GPUGUARD_CACHE)/bin/actionlint' -shellcheck='$(GPUGUARD_CACHE)/bin/shellcheck' .github/workflows/*.yaml

API := internal/api/v1
# $(call PROTOC,DIR) writes the generated code of the control protocol below DIR.
PROTOC = PATH='$(GPUGUARD_CACHE)/bin':"$$PATH" protoc \
	--go_out=paths=source_relative:$(1) --go-ttrpc_out=paths=source_relative:$(1) $(API)/control.proto

# The plugins have the versions that go.mod requires.
protoc:
	$(TOOLS) protoc
	GOBIN='$(GPUGUARD_CACHE)/bin' $(GO) install \
		google.golang.org/protobuf/cmd/protoc-gen-go github.com/containerd/ttrpc/cmd/protoc-gen-go-ttrpc

generate: protoc
	$(call PROTOC,.)

# The line with protoc's version is ignored, because it differs between distributions.
check-generated: protoc
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call PROTOC,"$$fresh") && \
	for file in "$$fresh"/$(API)/*.go; do \
		diff --unified --ignore-matching-lines='^//[[:space:]]*protoc  *v' "$(API)/$${file##*/}" "$$file" || \
			{ echo 'The generated code is out of date. Run: make generate' >&2; exit 1; }; \
	done

clean:
	rm -rf bin dist
