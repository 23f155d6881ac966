# Releases every node while the agents still have their rights.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpuprof-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpuprof.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    metadata:
      {{- include "gpuprof.podMetadata" (list . "uninstall" .Values.operator) | trim | nindent 6 }}
    spec:
      restartPolicy: Never
      serviceAccountName: gpuprof-operator
      {{- include "gpuprof.placement" (list . .Values.operator) | trim | nindent 6 }}
      containers:
        - name: uninstall
          image: {{ include "gpuprof.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/local/bin/gpuprof-operator, uninstall]
          resources: {{ .Values.operator.resources | toJson }}
          securityContext:
            {{- include "gpuprof.restricted" . | nindent 12 }}
