output "name" {
  description = "The Auto Scaling group's name."
  value       = aws_autoscaling_group.this.name
}

output "role_name" {
  description = "The name of the machines' role."
  value       = aws_iam_role.this.name
}

output "policy" {
  description = "What that role may do, as JSON."
  value       = aws_iam_role_policy.this.policy
}

output "files" {
  description = "All that the user data writes, by path."
  value       = local.files
}
