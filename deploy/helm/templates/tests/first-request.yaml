{{- $values := set (pick .Values.router "nodeSelector" "tolerations") "podTemplate" (.Values.test).podTemplate }}
{{- $pod := include "splitserve.withOverrides" (list "test" $values (include "splitserve.testPod" .)) | fromYaml }}
{{- /* The pod stays for `helm test --logs`, even past an uninstall, and the next test replaces it. */}}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" -}}
apiVersion: v1
kind: Pod
{{ merge (dict "metadata" (dict "annotations" $hook)) $pod | toYaml }}

{{- define "splitserve.testPod" -}}
{{- $pod := list . dict "front" -}}
metadata: {{- include "splitserve.metadata" (list . "test") | nindent 2 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      {{- include "splitserve.image" (list . "router" .Values.image) | nindent 6 }}
      command:
        - splitserve
        - generate
        - The capital of France is
        - --raw
        - --max-tokens=8
        - --address={{ include "splitserve.host" (list . "") }}:{{ int .Values.router.service.grpcPort }}
        {{- if .Values.tls.existingSecret }}
        - --ca-certs=/tls/front/ca.crt
        {{- end }}
      env:
        {{- include "splitserve.secretEnv" (list "SPLITSERVE_API_KEY" (include "splitserve.keysSecret" .) "api-key" "optional") | indent 8 }}
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
