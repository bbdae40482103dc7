//! `nodeferry demo`: the real engine, on local nodes, in a folder of its own.

mod screen;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use nodeferry_base::{Error, Result, StateFolder};
use nodeferry_cluster::{Cluster, Config, Filter, NodeId};
use nodeferry_jobs::{Control, Flush, Watch};
use nodeferry_runtime::PluginSource;
use serde_json::json;
use tokio::sync::{Notify, broadcast};

use self::screen::Screen;
use super::watch::EVENT_BACKLOG;
use super::{flush, reload};
use crate::interrupt::Interrupt;
use crate::output;
use crate::session::Session;

const FIRST_POLICY: &str = "{plugin: periodic, config: {every: 700ms}}";
const SECOND_POLICY: &str = "{plugin: checkpoints, config: {marker: .done, keep: 2}}";
const FINISHED: &str = "finished";
/// The training takes about 7 s, so after this it has failed.
const LONGEST_TRAINING: Duration = Duration::from_secs(60);

/// See it all work on this machine, with no cluster and no set-up
#[derive(clap::Args)]
#[command(after_help = "Example:\n  nodeferry demo")]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args, session: &Session) -> Result<ExitCode> {
    let stop = Arc::new(Notify::new());
    let signalled = Arc::clone(&stop);
    let interrupt = Interrupt::on_signal(move || signalled.notify_one())?;
    let made = tempfile::Builder::new().prefix("nodeferry-demo-").tempdir();
    let folder = made
        .map_err(|error| Error::io("make a folder in", &std::env::temp_dir(), error))?
        .keep();
    write(&folder.join("train.sh"), include_str!("train.sh"))?;
    let file = set_policy(&folder, FIRST_POLICY)?;

    screen::heading(
        1,
        "Plugins are sandboxed WebAssembly. Loading a node provider and two sync policies",
    );
    let state = folder.join("state");
    let host = session.host_with_state(StateFolder::new(state.clone()))?;
    let sources = ["local", "periodic", "checkpoints"]
        .map(|name| PluginSource::typed(name, host.environment()));
    let config = Config::load(&file, host.environment())?;
    futures::future::try_join_all(
        sources
            .iter()
            .map(|source| host.load_plugin(source, &config)),
    )
    .await?;
    let cluster = Cluster::open(Arc::clone(&host), config).await?;

    let shown = tokio::select! {
        shown = show(&cluster, &folder) => shown.map(Some),
        () = stop.notified() => Ok(None),
    };
    for termination in cluster
        .terminate(&cluster.nodes(Filter::default()).await?)
        .await?
    {
        termination.result?;
        screen::detail(format_args!("terminated {}", termination.id));
    }
    _ = fs::remove_dir_all(state);
    let Some((nodes, code)) = shown? else {
        return Ok(interrupt.exit_code().unwrap_or(1).into());
    };

    let results = folder.join("results");
    if session.json {
        output::json(
            &json!({"results": results.to_string_lossy(), "config": file.to_string_lossy()}),
        )?;
    } else {
        screen::results(&results, &nodes, &file)?;
    }
    Ok(code)
}

/// All but the nodes' end, which must come whatever happens here.
async fn show(cluster: &Arc<Cluster>, folder: &Path) -> Result<(Vec<NodeId>, ExitCode)> {
    screen::heading(2, "up: three local nodes start a small training job");
    let growths = cluster.up(&Default::default()).await?;
    let nodes: Vec<_> = growths
        .into_iter()
        .flat_map(|growth| growth.nodes)
        .map(|node| node.id)
        .collect();
    screen::detail(
        nodes
            .iter()
            .map(NodeId::as_str)
            .collect::<Vec<_>>()
            .join(", "),
    );

    screen::heading(
        3,
        "watch: the `periodic` policy brings their logs home on a timer",
    );
    let (sender, events) = broadcast::channel(EVENT_BACKLOG);
    let _watch = Watch::start(cluster, None, sender).await?;
    let control = Control::of(cluster)?;
    let mut screen = Screen::new(folder.join("results"), &nodes, events);
    let story = async {
        screen
            .follow(true, |line| line >= "step 12" || line == FINISHED)
            .await;
        screen::heading(
            4,
            "reload: `checkpoints` takes over. Logs flow, checkpoints arrive whole, two are kept",
        );
        set_policy(folder, SECOND_POLICY)?;
        control
            .reload()
            .await?
            .iter()
            .for_each(|swap| screen::detail(reload::describe(swap)));
        screen.follow(false, |line| line == FINISHED).await;
        Result::<()>::Ok(())
    };
    let stalled = |_| {
        Error::failure(
            "the demo's job did not finish. It needs sh, head, and a sleep that takes 0.1",
        )
    };
    tokio::time::timeout(LONGEST_TRAINING, story)
        .await
        .map_err(stalled)??;

    let flushed = control.flush(Some(cluster), &Flush::default()).await?;
    screen.finish();
    screen::heading(
        5,
        "down: every node is flushed first, so its last write is not lost",
    );
    Ok((nodes, flush::conclude(&flushed)))
}

fn set_policy(folder: &Path, policy: &str) -> Result<PathBuf> {
    let file = folder.join("nodeferry.yaml");
    write(
        &file,
        &format!("{}    policy: {policy}\n", include_str!("config.yaml")),
    )
    .map(|()| file)
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).map_err(|error| Error::io("write", path, error))
}
