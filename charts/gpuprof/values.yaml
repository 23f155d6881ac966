image:
  # Required. Build it with `cargo xtask image` or deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  # sha256:..., to pin the image whatever its tag.
  digest: ""
  pullPolicy: IfNotPresent
  # The nodes that it runs on: amd64, arm64, or both for a release's image. gpuprof keeps off the others.
  architecture: amd64

# For the agent and the operator, as [{name: ...}].
imagePullSecrets: []

# Added to every object.
commonLabels: {}

# Leaves user ids to OpenShift, and lets the agent use the SCC privileged. true, false, or auto for "where the cluster
# has OpenShift's API".
openshift: auto

policy:
  # Report, but never pause a collector or test the counters. Sessions still run where no collector seems to hold them.
  observeOnly: false
  # The namespaces that may run sessions. Empty means all.
  allowedNamespaces: []
  # No pause lasts longer. A session's timeoutSeconds is cut to fit.
  maxHoldSeconds: 1800
  # Lets a session with gpu.allowShared run on a GPU that others use too. It slows their work, and can observe it.
  allowSharedGpus: false
  # How long one node may be paused in any hour; 3600 is no limit. A capture is cut to what remains.
  maxPausedSecondsPerHour: 1800
  # How many nodes may be paused at once: a number, or a percentage of the nodes with GPUs (at least 1).
  maxPausedNodes: 10%
  # Lets agents swap the image of, and delete, the pods of collectors that have the podImage method.
  allowPodImage: false
  # Lets agents run the programs of collectors that have the command method. Whoever may write a CounterCollector is
  # then root on every node that is enabled for profiling.
  allowCommand: false

tools:
  # A mirror, such as registry.example.com/mirror. It takes the place of the host in each image below.
  registry: ""
  # Secrets to add to every session's pod, as [{name: ...}]. They must exist in the session's namespace.
  pullSecrets: []
  # If the workload's image has the release that its node would get, such as any 2025.3, pull no image for it. Looking
  # takes an init container, and finding it a second pod.
  preferOwn: true
  # Request ephemeral storage for the profiler's copy: 160Mi for ncu and 640Mi for nsys. Turn it off if an autoscaler's
  # node template or a batch queue does not know that resource.
  requestStorage: true
  # Where Nsight Compute is copied from. A session gets the first entry that fits its node. An image that is not
  # for both architectures also needs `architecture: amd64` or `arm64`. `gpuprof tool-image` also gives a
  # `path`, with which the image is mounted on nodes that have image volumes, and nothing is copied.
  ncu:
    - version: "2025.3.1"
      image: nvcr.io/nvidia/cuda:13.0.2-devel-ubuntu22.04
      minDriver: 580
      minComputeCapability: "7.5"
      maxComputeCapability: "12.1"
    - version: "2025.1.1"
      image: nvcr.io/nvidia/cuda:12.8.1-devel-ubuntu22.04
      minDriver: 570
      minComputeCapability: "7.0"
      maxComputeCapability: "12.0"
    - version: "2024.3.2"
      image: nvcr.io/nvidia/cuda:12.6.3-devel-ubuntu22.04
      minDriver: 535
      minComputeCapability: "7.0"
      maxComputeCapability: "9.0"
  # The same for Nsight Systems. These images have the copy that comes with Nsight Compute.
  nsys:
    - version: "2025.3.1"
      image: nvcr.io/nvidia/cuda:13.0.2-devel-ubuntu22.04
      minDriver: 580
      minComputeCapability: "7.5"
    - version: "2025.1.1"
      image: nvcr.io/nvidia/cuda:12.8.1-devel-ubuntu22.04
      minDriver: 570
      maxComputeCapability: "12.0"
    - version: "2024.3.2"
      image: nvcr.io/nvidia/cuda:12.6.3-devel-ubuntu22.04
      minDriver: 535
      maxComputeCapability: "9.0"

sessions:
  # For a template that names none, where NVIDIA's is not the nodes' default runtime: nvidia on k3s and Talos.
  runtimeClassName: ""

dra:
  # On nodes that NVIDIA's DRA driver serves, a session gets its GPUs through a claim of this class. Empty makes no claims.
  deviceClass: gpu.nvidia.com

# CounterCollector specs by name, merged over the known ones in files/collectors.yaml:
#   collectors:
#     host-dcgm-exporter: {enabled: false}
#     acme-monitor: {match: {units: [acme-monitor.service]}, methods: [{systemdUnit: {}}]}
collectors: {}

storage:
  # Where the operator moves reports: s3://BUCKET/PATH, gs://BUCKET/PATH, az://CONTAINER/PATH, or file:///PATH with
  # `volume` mounted there. Empty keeps each report on two nodes.
  url: ""
  # A Secret with the bucket's variables, such as AWS_ACCESS_KEY_ID. Workload identity needs none.
  secretName: ""
  # A volume source, such as {persistentVolumeClaim: {claimName: reports}}. Every operator replica must see it,
  # and no other installation may use it.
  volume: {}
  # A larger report fails its session, which keeps its log and summary.
  maxReportMiB: 4096
  # All the reports that one node keeps, copies from other nodes included.
  maxNodeMiB: 20480
  # On each node, one namespace may take this much of the room that the others leave. 100 is no limit.
  maxSharePercent: 50
  # A namespace whose sessions keep this much can start no more. 0 is no limit.
  maxNamespaceMiB: 0
  # Deletes finished sessions that have no ttlSecondsAfterFinished after this long, earlier ones too. 0 keeps them.
  defaultTtlSeconds: 0
  # How long files are kept whose session vanished with no deletion of its own being seen, as when the CRD is deleted.
  keepOrphansSeconds: 604800

downloads:
  # The operator's port, which the API server must reach. Managed control planes reach 10250 through their default
  # firewall rules.
  port: 10250
  # Where the API server reaches no pod, as on EKS with an overlay network, the command line uses a port-forward.
  # These groups get the right to one. It covers every port of every pod in gpuprof's namespace, whatever
  # networkPolicy says. A download still needs its session's token.
  portForwardGroups: []

networkPolicy:
  # Lets only the operator reach the agents' files, and closes every port that gpuprof does not serve.
  enabled: false
  # NetworkPolicy peers that may scrape metrics. Empty means anyone.
  metricsFrom: []
  # The same for downloads, which come from the API server or its konnectivity agents.
  apiServerFrom: []

agent:
  probeIntervalSeconds: 15
  # A collector that takes longer to collect again is reported as not restored.
  restoreTimeoutSeconds: 180
  kubeletDir: /var/lib/kubelet
  # Holds the journal, the reports and the undo program on each node. The command method needs a folder that is not
  # mounted noexec.
  stateDir: /var/lib/gpuprof
  # The container runtime's socket. Empty takes whichever of k3s's, containerd's and CRI-O's runs pods.
  criSockets: []
  # Node label keys that agents may change, beyond those of the collectors above. For CounterCollectors made by hand.
  extraPauseLabels: []
  # The same for the podImage method: the podLabels of such collectors, as [{app: acme-monitor}].
  extraPausePods: []
  # Without storage.url, nodes with no GPU keep the reports' second copies, so leave some in.
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  priorityClassName: ""
  # How many agents are replaced at once in an upgrade.
  maxUnavailable: 10%
  podLabels: {}
  podAnnotations: {}
  serviceAccountAnnotations: {}
  extraEnv: []
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 512Mi}

operator:
  # One leads, and all serve downloads. More than one get a PodDisruptionBudget.
  replicas: 1
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
  priorityClassName: ""
  topologySpreadConstraints: []
  podLabels: {}
  podAnnotations: {}
  # For workload identity, such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  extraEnv: []
  # For a bucket's key file or a private authority's certificate.
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 1Gi}

# A RUST_LOG filter for both.
logLevel: info

monitoring:
  # true, false, or auto for "where the cluster has the Prometheus Operator's API".
  prometheusRule:
    enabled: auto
    labels: {}
  podMonitor:
    enabled: auto
    labels: {}
    interval: 30s
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {}
