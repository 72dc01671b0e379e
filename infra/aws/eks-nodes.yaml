# Nodes that the pods of kuberay/rayjob.yaml fit on: eksctl create nodegroup -f infra/aws/eks-nodes.yaml
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata:
  name: my-cluster # one that exists
  region: us-east-1

managedNodeGroups:
  - name: convert-fleet-cpu
    instanceType: m6i.2xlarge
    amiFamily: AmazonLinux2023
    volumeSize: 200 # the image and a pod's scratch files
    minSize: 1
    desiredCapacity: 1
    maxSize: 9 # the head and eight workers
  - name: convert-fleet-l4
    instanceType: g6.2xlarge
    amiFamily: AmazonLinux2023
    volumeSize: 200
    minSize: 0
    desiredCapacity: 0
    maxSize: 2
    taints: [{key: nvidia.com/gpu, value: "true", effect: NoSchedule}]
    # The Cluster Autoscaler learns the disk of a group without nodes from this tag.
    tags: {k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage: 160Gi}
    propagateASGTags: true
  - name: convert-fleet-a10g
    instanceType: g5.2xlarge
    amiFamily: AmazonLinux2023
    volumeSize: 200
    minSize: 0
    desiredCapacity: 0
    maxSize: 2
    taints: [{key: nvidia.com/gpu, value: "true", effect: NoSchedule}]
    tags: {k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage: 160Gi}
    propagateASGTags: true
