// Package install registers gpuguard with containerd, kubelet and logind, and unregisters it.
//
// Install and uninstall use the same steps. [NewPlan] makes an in-memory draft of the node's config
// files, reverts the edits of earlier runs in the draft, and adds the edits that the [Options] need.
// [Plan.Apply] then writes the files that differ from the draft, and updates the services.
package install
