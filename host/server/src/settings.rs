//! What the operator gives a server: its flags, and the files that they name.

use std::path::PathBuf;

use nodeferry_base::{Environment, Error, Result};

use crate::listen::Address;
use crate::store;
use crate::terms::{self, TenantRights};
use crate::tls::Tls;

pub struct Settings {
    pub tenants: PathBuf,
    pub state: PathBuf,
    pub address: Address,
    pub protection: Protection,
    /// The server's own, from which the tenants file may take values.
    pub environment: Environment,
}

/// What keeps tokens from being read on their way.
pub enum Protection {
    /// They never leave this machine.
    Local,
    Tls {
        certificate: PathBuf,
        key: PathBuf,
    },
    /// The operator says that something in front speaks TLS.
    Proxy,
}

/// What the files held at one moment.
pub(crate) struct Reading {
    pub(crate) terms: TenantRights,
    pub(crate) tls: Option<Tls>,
    pub(crate) fingerprint: blake3::Hash,
}

impl Settings {
    /// Checks all that needs no socket, and changes nothing. Returns the tenants' names.
    pub fn check(&self) -> Result<Vec<String>> {
        let terms = self.read()?.terms;
        let known = store::inspect(&self.state)?;
        let mut names = Vec::new();
        for (name, rights) in terms {
            known
                .check_name(&name, &rights?)
                .map_err(|error| error.context(format_args!("tenant {name}")))?;
            names.push(name);
        }
        Ok(names)
    }

    pub(crate) fn read(&self) -> Result<Reading> {
        // First, so that a change in the midst of reading is noticed afterwards.
        let fingerprint = self.fingerprint();
        let tls = self.tls()?;
        let terms = terms::read(&self.tenants, &self.state, &self.files(), &self.environment)?;
        Ok(Reading {
            terms,
            tls,
            fingerprint,
        })
    }

    fn files(&self) -> Vec<&PathBuf> {
        let mut files = vec![&self.tenants];
        if let Protection::Tls { certificate, key } = &self.protection {
            files.extend([certificate, key]);
        }
        files
    }

    fn tls(&self) -> Result<Option<Tls>> {
        match (&self.address, &self.protection) {
            (Address::Tcp(address), Protection::Local)
                if !address.ip().to_canonical().is_loopback() =>
            {
                Err(Error::usage(format!(
                    "other machines can reach {address}, and tokens would travel to it in clear. Pass \
                     --tls-cert and --tls-key, or --behind-proxy if something in front speaks TLS"
                )))
            }
            (Address::Unix(_), Protection::Tls { .. }) => Err(Error::usage(
                "a Unix socket takes no TLS. Leave out --tls-cert and --tls-key",
            )),
            (_, Protection::Tls { certificate, key }) => Tls::read(certificate, key).map(Some),
            (_, Protection::Local | Protection::Proxy) => Ok(None),
        }
    }

    /// Of their contents. Kubernetes changes a mounted file by swapping a link above it, of which a
    /// watch on the file hears nothing.
    pub(crate) fn fingerprint(&self) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new();
        // A pipe can be read only once.
        for file in self.files().into_iter().filter(|file| file.is_file()) {
            hasher.update(&std::fs::read(file).unwrap_or_default());
        }
        hasher.finalize()
    }
}
