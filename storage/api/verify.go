package api

import (
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// VerifyRequest describes a pull that containerd is about to start.
type VerifyRequest struct {
	Image string `json:"image"`
	// Root is the index or manifest that the name resolves to.
	Root ocispec.Descriptor `json:"root"`
}

// VerifyResponse is the gate's decision about the pull.
type VerifyResponse struct {
	// Refusal is the reason why the pull is refused. It is empty if the pull is allowed.
	Refusal string `json:"refusal"`
}

// VerifyMethod checks whether a pull may start. containerd runs gpuguard-verifier, which calls this method.
const VerifyMethod Method[VerifyRequest, VerifyResponse] = "Verify"
