# Builders. docs/deployment.md says what each machine needs.

variable "datacenters" {
  type    = list(string)
  default = ["*"]
}

variable "bin_dir" {
  description = "Where each machine has the programs."
  type        = string
  default     = "/usr/bin"
}

variable "config_dir" {
  description = "Where each machine has builder.toml."
  type        = string
  default     = "/etc/lamina"
}

variable "user" {
  type    = string
  default = "lamina"
}

variable "count" {
  type    = number
  default = 2
}

job "lamina-builder" {
  datacenters = var.datacenters

  update {
    max_parallel = 1
    auto_revert  = true
  }

  group "builder" {
    count = var.count

    network {
      port "api" {}
      port "metrics" {}
    }

    service {
      name     = "lamina-builder"
      provider = "nomad"
      port     = "api"

      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    service {
      name     = "lamina-builder-metrics"
      provider = "nomad"
      port     = "metrics"
    }

    restart {
      attempts = 10
      interval = "1m"
      delay    = "2s"
      mode     = "delay"
    }

    task "builder" {
      driver       = "raw_exec"
      user         = var.user
      kill_signal  = "SIGTERM"
      kill_timeout = "30s"

      config {
        command = "${var.bin_dir}/lamina-builder"
        args    = ["--config", "${var.config_dir}/builder.toml"]
      }

      env {
        LAMINA_BUILDER_LISTEN         = "https://${NOMAD_ADDR_api}"
        LAMINA_BUILDER_METRICS_LISTEN = "${NOMAD_ADDR_metrics}"
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/lamina-builder" }}{{ with nomadVar "nomad/jobs/lamina-builder" }}
          {{ range .Tuples }}{{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}{{ end }}
        EOT
      }

      resources {
        cpu    = 2000
        memory = 2048
      }
    }
  }
}
