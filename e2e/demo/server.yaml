# A live server to arm and capture. It launches kernels without end.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  replicas: 1
  # A node may have no GPU to spare for a surge.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
    spec:
      nodeSelector: {gpuprof.dev/profiling: enabled}
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: localhost/workload:e2e
          command: [workload]
          env:
            - {name: KERNELS, value: "1000000000000"}
            - {name: GAP_SECONDS, value: "0.05"}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
