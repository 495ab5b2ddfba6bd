package api

import (
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

// VerifyRequest is a pull that containerd is about to begin.
type VerifyRequest struct {
	Image string             `json:"image"`
	Root  ocispec.Descriptor `json:"root"`
}

// VerifyResponse is the gate's verdict.
type VerifyResponse struct {
	// Refusal is empty if the pull may go ahead.
	Refusal string `json:"refusal"`
}

// VerifyMethod is the gate's call for the verifier.
const VerifyMethod Method[VerifyRequest, VerifyResponse] = "Verify"
