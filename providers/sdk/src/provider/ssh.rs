//! Short ways to speak of machines that the host reaches through SSH.

use super::{SshConnection, Traits};
use crate::json;

impl SshConnection {
    /// On the usual port, with the user's own keys.
    pub fn new(user: impl Into<String>, host: impl Into<String>) -> Self {
        Self {
            host: host.into(),
            port: 0,
            user: user.into(),
            key: None,
            container: None,
            extra: Vec::new(),
        }
    }

    /// Says that the machine outlasts its node, and so keeps its host key for the next.
    pub fn fixed_host(mut self) -> Self {
        self.extra.push(("fixed-host".to_owned(), String::new()));
        self
    }
}

impl Traits {
    /// Keeps the state in this account's home, where every cluster and every machine shares it.
    pub fn state_host(
        mut self,
        SshConnection {
            host,
            port,
            user,
            key,
            ..
        }: &SshConnection,
    ) -> Self {
        let place = json!({"host": host, "port": port, "user": user, "key": key});
        self.extra
            .push(("state-host".to_owned(), place.to_string()));
        self
    }
}
