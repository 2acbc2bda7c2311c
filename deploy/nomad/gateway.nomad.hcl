# Gateways, which learn of hosts and builders from Nomad's own service catalogue.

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
  description = "Where each machine has gateway.toml."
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

variable "port" {
  description = "The port that clients or a load balancer dial."
  type        = number
  default     = 7443
}

job "lamina-gateway" {
  datacenters = var.datacenters

  update {
    max_parallel = 1
    auto_revert  = true
  }

  group "gateway" {
    count = var.count

    network {
      port "api" {
        static = var.port
      }
      port "metrics" {}
    }

    service {
      name     = "lamina-gateway"
      provider = "nomad"
      port     = "api"

      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    service {
      name     = "lamina-gateway-metrics"
      provider = "nomad"
      port     = "metrics"
    }

    restart {
      attempts = 10
      interval = "1m"
      delay    = "2s"
      mode     = "delay"
    }

    task "gateway" {
      driver       = "raw_exec"
      user         = var.user
      kill_signal  = "SIGTERM"
      kill_timeout = "30s"

      config {
        command = "${var.bin_dir}/lamina-gateway"
        args    = ["--config", "${var.config_dir}/gateway.toml"]
      }

      env {
        LAMINA_GATEWAY_LISTEN         = "https://${NOMAD_ADDR_api}"
        LAMINA_GATEWAY_METRICS_LISTEN = "${NOMAD_ADDR_metrics}"
        LAMINA_GATEWAY_HOSTS          = "[\"file:${NOMAD_TASK_DIR}/hosts\"]"
        LAMINA_GATEWAY_BUILDERS       = "[\"file:${NOMAD_TASK_DIR}/builders\"]"
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/lamina-gateway" }}{{ with nomadVar "nomad/jobs/lamina-gateway" }}
          {{ range .Tuples }}{{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}{{ end }}
        EOT
      }

      template {
        destination = "local/hosts"
        change_mode = "noop"
        data        = <<-EOT
          {{ range nomadService "lamina-host" }}https://{{ .Address }}:{{ .Port }}
          {{ end }}
        EOT
      }

      template {
        destination = "local/builders"
        change_mode = "noop"
        data        = <<-EOT
          {{ range nomadService "lamina-builder" }}https://{{ .Address }}:{{ .Port }}
          {{ end }}
        EOT
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
