# What the head and the workers run as. Give this account a role that has aws/bucket-policy.json.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: convert-fleet
  # For IAM roles for service accounts. EKS Pod Identity needs no annotation.
  # annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/convert-fleet"}
