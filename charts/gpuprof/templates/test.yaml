apiVersion: v1
kind: Pod
metadata:
  name: gpuprof-test
  namespace: {{ .Release.Namespace | quote }}
  {{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
  {{- $values := dict "podLabels" .Values.operator.podLabels "podAnnotations" (merge $hook (.Values.operator.podAnnotations | default dict)) }}
  {{- include "gpuprof.podMetadata" (list . "test" $values) | trim | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: gpuprof-operator
  enableServiceLinks: false
  {{- include "gpuprof.placement" (list . .Values.operator) | trim | nindent 2 }}
  containers:
    - name: check
      command: [/usr/local/bin/gpuprof-operator, check]
      {{- include "gpuprof.operatorContainer" . | nindent 6 }}
      volumeMounts: {{ .Values.operator.extraVolumeMounts | default list | toJson }}
  volumes: {{ .Values.operator.extraVolumes | default list | toJson }}
