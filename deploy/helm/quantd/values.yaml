image:
  # Where you pushed the image of deploy/Dockerfile. Required.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

# dedicated: the daemon requests GPUs from the device plugin, and no other pod gets them.
# shared: it sees every GPU and requests none, and serves CUDA IPC on a socket on the node.
profile: dedicated

dedicated:
  # On each node. A node with fewer gets no daemon.
  gpus: 1

shared:
  socketFolder: /run/quantd
  # 660 admits only clients whose group is runAsGroup.
  socketMode: "660"
  # Joins the node's PID and IPC namespaces, for drivers whose CUDA IPC does not cross containers.
  hostNamespaces: false

# The GPU nodes, for the daemon and the parts of a checkpoint job.
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# Set it to nvidia where that is not the nodes' default runtime.
runtimeClassName: ""

# Every pod's user, who must be able to write to the storage.
runAsUser: 65532
runAsGroup: 65532

daemon:
  # "[::]" in an IPv6 cluster.
  bindAddress: 0.0.0.0
  # With "all", a node whose GPUs are missing fails and does not serve from its CPU.
  devices: all
  graceSeconds: 20
  extraArgs: []
  resources:
    requests: {cpu: "2", memory: 4Gi}

# Secrets of your own, each with tls.crt, tls.key and ca.crt. The server's certificate must be for
# NAME.NAMESPACE.svc. With neither, the chart makes both, and keeps them over upgrades.
tls:
  serverSecret: ""
  clientSecret: ""

storage:
  # A ReadWriteMany claim, at /data in every pod. It is the daemon's --data-root.
  claim: ""

# Jobs that clients submit to a daemon, with --remote. They are on if claim or hostPath is set, and
# each node's state is in a folder of that node's name there.
jobs:
  # A ReadWriteMany claim with locks. It must not be storage.claim, whose files clients can reach.
  claim: ""
  # Or a folder on each node. This needs the privileged Pod Security level.
  hostPath: ""
  maxJobs: 2
  # This needs the image of deploy/python.Dockerfile, as do calibrating and evaluating.
  allowHub: false
  # Each is s3://BUCKET/PREFIX, with :ro after it if jobs may only read it.
  allowBuckets: []
  # A Secret whose keys become the daemon's variables: HF_TOKEN, AWS_ACCESS_KEY_ID and so on.
  secret: ""

# For the Prometheus Operator.
monitoring:
  enabled: false
  interval: 15s
  # Those that your Prometheus selects monitors and rules by.
  labels: {}
  # --set-file monitoring.rules=deploy/prometheus/rules.yml
  rules: ""

# A checkpoint job, which runs if source is set. Each end is beneath /data, or s3://BUCKET/PREFIX.
quantize:
  source: ""
  destination: ""
  format: nvfp4
  # Used in place of the format, if it is set.
  recipe: ""
  # A Secret whose keys become variables: AWS_ACCESS_KEY_ID, AWS_REGION, AWS_ENDPOINT_URL and so on.
  bucketSecret: ""
  parts: 4
  retriesPerPart: 3
  extraArgs: []
  resources:
    requests: {cpu: "2", memory: 2Gi}

# Benchmarks every device. With storage, the reports and the history are in /data/sweeps. With none,
# there is no baseline, and so no card can be found missing.
sweep:
  enabled: false
  schedule: "0 3 * * *"
  deadlineSeconds: 3600
  # What fails the Job, as for quantctl bench --fail-on. A dedicated node that loses a GPU gets no
  # daemon, and so is unswept. Leave that out if nodes come and go. A GPU that another pod uses is
  # inconclusive, so leave that out with the shared profile.
  failOn: [slow, missing, inconclusive, unswept]
  # An earlier sweep's JSON, beneath /data, in place of the history.
  baseline: ""
  extraArgs: ["--kernels=memcpy,fp8-row,mxfp8,nvfp4", --shapes=large]
  resources:
    requests: {cpu: 100m, memory: 512Mi}
