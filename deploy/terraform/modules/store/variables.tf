variable "bucket" {
  description = "The name of the bucket to make."
  type        = string
}

variable "kms_key_arn" {
  description = "The key that encrypts it, or null for S3's own."
  type        = string
}
