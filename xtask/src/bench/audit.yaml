# Logs each write by gpuprof's service accounts, once.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    userGroups: ["system:serviceaccounts:gpuprof"]
    verbs: [create, update, patch, delete, deletecollection]
