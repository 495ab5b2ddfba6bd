apiVersion: v2
name: gpuguard
description: Installs gpuguard on GPU nodes, and adds its RuntimeClass
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
