apiVersion: v2
name: lowbit
description: Serve fp16, fp8 and 4-bit ONNX models on CPUs.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
