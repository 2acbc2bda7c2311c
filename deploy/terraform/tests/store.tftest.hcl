# These tests only plan, and ask AWS nothing.
provider "aws" {
  region                      = "eu-west-1"
  access_key                  = "test"
  secret_key                  = "test"
  skip_credentials_validation = true
  skip_metadata_api_check     = true
  skip_requesting_account_id  = true
}

variables {
  bucket      = "store"
  kms_key_arn = "arn:aws:kms:eu-west-1:111122223333:key/abc"
}

run "the_bucket_is_private_and_encrypted" {
  command = plan

  module {
    source = "./modules/store"
  }

  assert {
    condition = alltrue([
      aws_s3_bucket_public_access_block.this.block_public_acls,
      aws_s3_bucket_public_access_block.this.block_public_policy,
      aws_s3_bucket_public_access_block.this.ignore_public_acls,
      aws_s3_bucket_public_access_block.this.restrict_public_buckets,
      one(aws_s3_bucket_ownership_controls.this.rule).object_ownership == "BucketOwnerEnforced",
    ])
    error_message = "The bucket could be made public."
  }

  assert {
    condition = alltrue([
      for default in one(aws_s3_bucket_server_side_encryption_configuration.this.rule).apply_server_side_encryption_by_default :
      default.sse_algorithm == "aws:kms" && default.kms_master_key_id == var.kms_key_arn
    ])
    error_message = "The bucket does not use the operator's key."
  }

  assert {
    condition = alltrue([
      for statement in jsondecode(aws_s3_bucket_policy.this.policy).Statement :
      statement.Effect == "Deny" && statement.Condition.Bool["aws:SecureTransport"] == "false"
    ])
    error_message = "The bucket's policy must only refuse plain HTTP."
  }

  assert {
    condition     = toset(flatten(output.statements.gateway[*].Action)) == toset(["s3:ListBucket", "s3:GetObject", "kms:Decrypt"])
    error_message = "A gateway can do more than read."
  }

  assert {
    condition = !anytrue(flatten([
      for statement in output.statements.host : [
        for resource in statement.Resource : can(regex("/(chunks|layers|images|refs|_gc)/", resource))
      ] if contains(statement.Action, "s3:PutObject")
    ]))
    error_message = "A host can publish images."
  }

  assert {
    condition = !anytrue(flatten([
      for statement in concat(output.statements.host, output.statements.builder) : [
        for resource in statement.Resource : can(regex("/(chunks|layers|images|\\*)/\\*$", resource))
      ] if contains(statement.Action, "s3:DeleteObject")
    ]))
    error_message = "A service can delete images' data, which is for the collector alone."
  }
}
