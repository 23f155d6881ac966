# The chart's values for the local cluster, which can pull nothing.
image:
  repository: localhost/gpuprof
  tag: e2e
  pullPolicy: IfNotPresent
policy:
  # No limit: the scenarios keep node1 paused for most of an hour.
  maxPausedSecondsPerHour: 3600
agent:
  probeIntervalSeconds: 4
tools:
  # The nodes have the images already.
  preferOwn: false
  ncu:
    - version: "2025.3.1"
      image: localhost/nsight-compute:2025.3.1
      minDriver: 580
      minComputeCapability: "7.5"
  nsys:
    - version: "2025.3.1"
      image: localhost/nsight-systems:2025.3.1
      minDriver: 580
