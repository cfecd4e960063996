apiVersion: v2
name: splitserve
description: Serves a language model with prefill and decode on separate workers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
  artifacthub.io/links: |
    - name: License
      url: https://www.apache.org/licenses/LICENSE-2.0
