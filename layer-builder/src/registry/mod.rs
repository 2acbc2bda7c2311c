//! A client for the OCI distribution API.
//!
//! From the bottom up: [`http`] admits each URL and follows redirects, [`auth`] answers challenges,
//! a [`Repository`] joins the two, and a [`Source`] and a [`Destination`] pull and push with retries.

mod auth;
mod destination;
mod download;
mod error;
mod http;
mod reach;
mod reply;
mod repository;
mod retry;
mod source;
#[cfg(test)]
mod tests;
mod token;

use std::sync::Arc;

use lamina_proto::v1::RegistryCredentials;

use self::{auth::Login, http::Http, repository::Repository};
pub(crate) use self::{
    destination::Destination,
    error::{Error, Problem},
    source::Source,
};
use crate::Config;

/// What all calls share: the connections and the configuration, and never a token.
pub(crate) struct Registries {
    config: Arc<Config>,
    http: Arc<Http>,
}

impl Registries {
    pub fn new(config: Arc<Config>) -> Self {
        Self { http: Arc::new(Http::new(config.clone())), config }
    }

    /// Opens `repository` for reading, through the registry's mirrors if it has any.
    pub fn source(
        &self,
        registry: &str,
        repository: &str,
        credentials: &[RegistryCredentials],
    ) -> Result<Source, Error> {
        self.admit(registry)?;
        let mirrors =
            self.config.registry(registry).into_iter().flat_map(|settings| &settings.mirrors);
        let mirrors = mirrors.map(|mirror| {
            let name = format!("{}{repository}", mirror.prefix);
            self.repository(&mirror.host, &name, "pull", credentials).mirror_of(registry)
        });
        let origin = self.repository(registry, repository, "pull", credentials);
        Ok(Source::new(self.http.clone(), mirrors.collect(), origin))
    }

    /// Opens `repository` for writing.
    pub fn destination(
        &self,
        registry: &str,
        repository: &str,
        credentials: &[RegistryCredentials],
    ) -> Result<Destination, Error> {
        self.admit(registry)?;
        let repository = self.repository(registry, repository, "pull,push", credentials);
        Ok(Destination::new(self.http.clone(), repository))
    }

    fn admit(&self, registry: &str) -> Result<(), Error> {
        if self.config.any_registry || self.config.registry(registry).is_some() {
            return Ok(());
        }
        let problem = Problem::NotAllowed("is not among this builder's `registries`");
        Err(Error { host: registry.into(), problem })
    }

    fn repository(
        &self,
        host: &str,
        name: &str,
        actions: &str,
        credentials: &[RegistryCredentials],
    ) -> Repository {
        let login = Login::choose(host, credentials, self.config.docker_config.as_deref());
        Repository::new(self.http.clone(), host, name, actions, login)
    }
}
