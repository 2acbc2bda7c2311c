output "url" {
  description = "The value of a service's `store`."
  value       = "s3://${aws_s3_bucket.this.bucket}"
}

output "statements" {
  description = "IAM statements for `builder`, `host`, `gateway` and `upkeep`."
  value       = local.statements
}
