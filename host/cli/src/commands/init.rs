//! `nodeferry init`.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use nodeferry_base::{Error, Result};
use serde_json::{Value, json};

use crate::output;
use crate::session::Session;

const FILE: &str = "nodeferry.yaml";
/// Leaves room for a pod's suffix.
const LONGEST_NAME: usize = 30;

/// Write a nodeferry.yaml that makes pods in the current namespace, sends this folder to them, and brings results back
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  nodeferry init\n  nodeferry init -n research --image rayproject/ray:2.52.0 --count 4"
)]
pub(crate) struct Args {
    /// The pods' image
    #[arg(long, default_value = "python:3.12")]
    image: String,
    /// How many pods
    #[arg(long, default_value_t = 1)]
    count: u32,
}

pub(crate) async fn run(args: Args, session: &Session) -> Result<ExitCode> {
    let file = session.file().unwrap_or(Path::new(FILE));
    if file.symlink_metadata().is_ok() {
        let shown = file.display();
        return Err(Error::usage(format!(
            "{shown} exists already. Edit it, or name another with -f"
        )));
    }
    let host = session.host()?;
    let target = host.kubernetes().target().await?;
    let path = session.environment.path(file);
    let cluster = cluster_name(path.parent().unwrap_or(&path));
    let text = config(&cluster, &target.namespace, &args);
    File::create_new(&path)
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| Error::io("write", &path, error))?;
    if session.json {
        output::json(&json!({"file": path, "cluster": cluster, "namespace": target.namespace}))?;
    } else {
        output::line(format_args!(
            "Wrote {}, for the namespace {} of {}. Next: nodeferry up, and nodeferry watch",
            file.display(),
            target.namespace,
            target.server
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The folder's name, as far as a pod's name can start with it.
fn cluster_name(folder: &Path) -> String {
    let name = folder
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let words = name
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let joined = format!("{:.LONGEST_NAME$}", Vec::from_iter(words).join("-"));
    match joined.trim_end_matches('-') {
        "" => "training".to_owned(),
        name => name.to_owned(),
    }
}

fn config(cluster: &str, namespace: &str, Args { image, count }: &Args) -> String {
    // JSON's quotes are YAML's too.
    let [cluster, namespace, image] = [cluster, namespace, image].map(Value::from);
    format!(
        r#"version: 1
# Whoever uses this name in this namespace shares these pods.
cluster: {cluster}
provider:
  plugin: kubernetes
  config: {{namespace: {namespace}}}
node_types:
  worker:
    count: {count}
    config:
      spec:
        containers:
          - name: main
            image: {image}
            command: [sleep, infinity]
sync:
  code:
    from: .
    to: "*:/tmp/code"
    gitignore: true
    exclude: [/results]
    policy: {{plugin: live}}
  results:
    from: "*:/tmp/results"
    to: ./results
"#
    )
}
