version: "2"

run:
  build-tags: [vm, gpu, torch, slow]

formatters:
  enable:
    - gofumpt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/gpuguard/gpuguard

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - exhaustive
    - lll
    - misspell
    - modernize
    - nolintlint
    - revive
    - thelper
    - unconvert
    - unparam
    - usetesting
  settings:
    govet:
      enable:
        - nilness
    lll:
      line-length: 140
      tab-width: 4
    exhaustive:
      default-signifies-exhaustive: true
    depguard:
      rules:
        # Imports go one way: cmd -> shim -> hooks, nvidia, storage -> internal.
        internal:
          files: ["${base-path}/internal/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd
              desc: internal/ imports only internal/
            - pkg: github.com/gpuguard/gpuguard/shim
              desc: internal/ imports only internal/
            - pkg: github.com/gpuguard/gpuguard/hooks
              desc: internal/ imports only internal/
            - pkg: github.com/gpuguard/gpuguard/nvidia
              desc: internal/ imports only internal/
            - pkg: github.com/gpuguard/gpuguard/storage
              desc: internal/ imports only internal/
        hooks:
          files: ["${base-path}/hooks/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd
              desc: hooks/ imports only hooks/ and internal/
            - pkg: github.com/gpuguard/gpuguard/shim
              desc: hooks/ imports only hooks/ and internal/
            - pkg: github.com/gpuguard/gpuguard/nvidia
              desc: hooks/ imports only hooks/ and internal/
            - pkg: github.com/gpuguard/gpuguard/storage
              desc: hooks/ imports only hooks/ and internal/
        nvidia:
          files: ["${base-path}/nvidia/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd
              desc: nvidia/ imports only nvidia/ and internal/
            - pkg: github.com/gpuguard/gpuguard/shim
              desc: nvidia/ imports only nvidia/ and internal/
            - pkg: github.com/gpuguard/gpuguard/hooks
              desc: nvidia/ imports only nvidia/ and internal/
            - pkg: github.com/gpuguard/gpuguard/storage
              desc: nvidia/ imports only nvidia/ and internal/
        storage:
          files: ["${base-path}/storage/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd
              desc: storage/ imports only storage/ and internal/
            - pkg: github.com/gpuguard/gpuguard/shim
              desc: storage/ imports only storage/ and internal/
            - pkg: github.com/gpuguard/gpuguard/hooks
              desc: storage/ imports only storage/ and internal/
            - pkg: github.com/gpuguard/gpuguard/nvidia
              desc: storage/ imports only storage/ and internal/
        shim:
          files: ["${base-path}/shim/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd
              desc: shim/ imports no program's packages
        other-programs:
          files: ["${base-path}/cmd/**", "!${base-path}/cmd/gpuguard/**"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/cmd/gpuguard/
              desc: the packages under cmd/gpuguard/ belong to that program
        test-harness:
          files: ["!${base-path}/integration/**", "!$test"]
          deny:
            - pkg: github.com/gpuguard/gpuguard/integration
              desc: only tests import integration/
        unstable-containerd:
          files: ["!**/shim/run.go"]
          deny:
            - pkg: github.com/containerd/containerd/v2/cmd
              desc: containerd may change cmd/... in any release, so only shim/run.go imports it
        runc:
          deny:
            - pkg: github.com/opencontainers/runc
              desc: runc is a program, not a library
  exclusions:
    presets:
      # Closing what was only read, and printing.
      - std-error-handling
    rules:
      # This package has longer lines.
      - path: ^storage/gate/
        linters: [lll]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
