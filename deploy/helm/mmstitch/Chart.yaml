apiVersion: v2
name: mmstitch
description: The front half of vision-language model serving, with its Redis cache and vLLM.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
