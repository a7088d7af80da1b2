apiVersion: v2
name: modelstage
description: vLLM's OpenAI server, with a model that is validated in S3 and streamed from it
type: application
version: 0.3.0
appVersion: 0.3.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [vllm, s3, llm, inference]
annotations:
  licenses: Apache-2.0
