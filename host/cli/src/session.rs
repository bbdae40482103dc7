//! The flags that every command takes, and the host and cluster that they lead to.

use std::cell::OnceCell;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::builder::NonEmptyStringValueParser;
use nodeferry_engine::config::Selection;
use nodeferry_engine::job::Control;
use nodeferry_engine::{Cluster, Config, Environment, Error, Host, Result, StateFolder};
use nodeferry_runtime::{Compiler, Runtime};
use nodeferry_transport::kubernetes::Settings;

const DEFAULT_FILES: [&str; 2] = ["nodeferry.yaml", "nodeferry.yml"];
/// The argument with which this program runs itself as its compiler.
pub(crate) const COMPILE_PLUGIN: &str = "compile-plugin";

#[derive(clap::Args)]
#[command(next_help_heading = "Options for every command")]
pub(crate) struct Globals {
    /// The config file [default: ./nodeferry.yaml, if there is one]
    #[arg(short, long, global = true)]
    file: Option<PathBuf>,
    /// The Kubernetes namespace
    #[arg(short, long, global = true, value_parser = NonEmptyStringValueParser::new())]
    namespace: Option<String>,
    /// Only the pods with these labels, as in app=ray
    #[arg(short = 'l', long, global = true, value_parser = NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// The kubeconfig's context
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig [default: $KUBECONFIG, ~/.kube/config, or this pod's service account]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Print results as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Log what happens in detail
    #[arg(short, long, global = true)]
    pub(crate) verbose: bool,
}

/// One run of the program. It loads only what its command asks for.
pub(crate) struct Session {
    pub(crate) json: bool,
    pub(crate) environment: Environment,
    globals: Globals,
    host: OnceCell<Arc<Host>>,
}

impl Session {
    pub(crate) fn new(globals: Globals) -> Result<Self> {
        let folder = std::env::current_dir().map_err(|error| {
            Error::failure(format!("cannot use the current folder: {error}. Change to another"))
        })?;
        let environment = Environment::new(std::env::vars_os(), folder);
        Ok(Self { json: globals.json, environment, globals, host: OnceCell::new() })
    }

    pub(crate) fn host(&self) -> Result<Arc<Host>> {
        if let Some(host) = self.host.get() {
            return Ok(host.clone());
        }
        let host = self.host_with_state(StateFolder::new(self.environment.state_home()?))?;
        Ok(self.host.get_or_init(|| host).clone())
    }

    pub(crate) fn host_with_state(&self, state: StateFolder) -> Result<Arc<Host>> {
        // This very program, even after an upgrade has replaced its file.
        let compiler = Compiler::new("/proc/self/exe", [COMPILE_PLUGIN]);
        let runtime =
            Runtime::new(self.environment.cache_home().map(|cache| cache.join("plugins")), compiler)?;
        Ok(Host::new(self.environment.clone(), runtime, state, self.kubernetes()?, self.environment.ssh()))
    }

    pub(crate) fn config(&self) -> Result<Config> {
        let Globals { namespace, selector, .. } = &self.globals;
        let selection = Selection { namespace: namespace.clone(), selector: selector.clone() };
        match self.file() {
            Some(file) => Config::load(file, &self.environment)?.select(selection),
            None => Ok(Config::without_file(selection)),
        }
    }

    /// Whether the user chose the config file, and did not just happen to be beside one.
    pub(crate) fn names_file(&self) -> bool {
        self.globals.file.is_some()
    }

    fn file(&self) -> Option<&Path> {
        // A dangling link counts as a file: falling back to every pod of a namespace would surprise.
        let default = || DEFAULT_FILES.iter().map(Path::new).find(|path| path.symlink_metadata().is_ok());
        self.globals.file.as_deref().or_else(default)
    }

    /// The way to the running jobs. A watch outlives a broken config, so with one running there may
    /// be no cluster to return.
    pub(crate) async fn control(&self) -> Result<(Control, Option<Arc<Cluster>>)> {
        match (self.cluster().await, self.file()) {
            (Ok(cluster), _) => Ok((Control::of(&cluster)?, Some(cluster))),
            (Err(error), Some(file)) => {
                let control = Control::of_file(&*self.host()?, file, self.globals.namespace.as_deref()).await;
                Ok((control.ok_or(error)?, None))
            }
            (Err(error), None) => Err(error),
        }
    }

    pub(crate) async fn cluster(&self) -> Result<Arc<Cluster>> {
        let config = self.config()?;
        Cluster::open(self.host()?, config).await
    }

    fn kubernetes(&self) -> Result<Settings> {
        let named = self.globals.kubeconfig.as_deref().map(|path| self.environment.path(path));
        if let Some(path) = named.as_ref().filter(|path| !path.exists()) {
            return Err(Error::usage(format!("there is no file {}. Check --kubeconfig", path.display())));
        }
        Ok(Settings {
            in_cluster: named.is_none() && self.environment.variable("KUBERNETES_SERVICE_HOST").is_some(),
            kubeconfigs: named.map_or_else(|| self.environment.kubeconfigs(), |path| vec![path]),
            context: self.globals.context.clone(),
            namespace: self.globals.namespace.clone(),
            interactive: std::io::stdin().is_terminal(),
        })
    }
}
