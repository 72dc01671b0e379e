# A Ray cluster on EC2, without Kubernetes. See docs/guides/deploying.md.
#   ray up infra/aws/cluster.yaml
#   ray exec infra/aws/cluster.yaml 'RAY_ADDRESS=auto /app/jobs/convert_fleet.py /app/configs/nightly.yaml'
cluster_name: convert-fleet
max_workers: 12
idle_timeout_minutes: 10 # a new node takes minutes to pull the image
auth_mode: token # `ray up` brings this machine's token, and makes one if there is none

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: example.com/convert-fleet:0.2.0
  container_name: convert-fleet
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token # for `ray exec` too
    - --env FLEET_BUCKET=ml-fleet

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # only the driver runs here
    node_config:
      InstanceType: m6i.large
      # Has Docker and a driver for CUDA 13. Ray's own choice is an Ubuntu 18.04 with one for CUDA 11.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: convert-fleet-head} # bucket-policy.json and head-policy.json
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, VolumeType: gp3, Encrypted: true}}
  cpu:
    min_workers: 1
    max_workers: 8
    resources: {}
    node_config: &worker
      InstanceType: m6i.2xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: convert-fleet} # bucket-policy.json
      BlockDeviceMappings: *disk
  l4:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 0, GPU: 1} # so that no export holds a GPU node
    labels: {ray.io/accelerator-type: L4, convert-fleet/compute-capability: sm89}
    docker: &gpu {worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]}
    node_config: {<<: *worker, InstanceType: g6.2xlarge}
  a10g:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 0, GPU: 1}
    labels: {ray.io/accelerator-type: A10G, convert-fleet/compute-capability: sm86}
    docker: *gpu
    node_config: {<<: *worker, InstanceType: g5.2xlarge}

# The image has everything; Ray's defaults would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on loopback: reach it with `ray dashboard`.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --object-manager-port=8076 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
