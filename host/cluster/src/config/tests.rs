use std::fs;

use nodeferry_base::ErrorKind;

use super::*;

const CLEAN: &str = r#"version: 1
cluster: tuning
provider:
  plugin: kubernetes
  config: {namespace: research}
node_types:
  head: {count: 1, config: {image: python}}
  worker:
    count: 2
    config: {image: python}
sync:
  results:
    from: "*:/tmp/results"
    to: ./results
    delete: true
    route: exec
    bandwidth: 5MB
limits: {wall_time: 5m}
"#;

struct Project(tempfile::TempDir);

impl Project {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("project")).unwrap();
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("project").join(name)
    }

    fn load(&self, contents: impl AsRef<[u8]>) -> Result<Config> {
        fs::write(self.path("nodeferry.yaml"), contents).unwrap();
        let variables = [
            ("HOME", "/home/ada"),
            ("WORKERS", "2"),
            ("SECRET", "hunter2"),
        ];
        let variables = variables.map(|(name, value)| (name.into(), value.into()));
        Config::load(
            Path::new("project/nodeferry.yaml"),
            &Environment::new(variables, self.0.path().into()),
        )
    }
}

fn refusal(contents: impl AsRef<[u8]>) -> String {
    let error = Project::new().load(contents).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    error.to_string()
}

fn with(old: &str, new: &str) -> String {
    assert!(CLEAN.contains(old), "{old}");
    CLEAN.replace(old, new)
}

#[test]
fn job_gets_its_values_and_its_defaults() {
    let project = Project::new();
    let job = project.load(CLEAN).unwrap().sync.remove("results").unwrap();
    assert_eq!(job.to, Place::Driver(project.path("results")));
    assert_eq!(
        (job.delete, job.route, job.bandwidth),
        (true, Route::Exec, Some(5_000_000))
    );
    assert_eq!(
        job.policy().plugin,
        PluginSource::BuiltIn("checkpoints".into())
    );
}

#[test]
fn examples_in_the_manual_load() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
    for page in [
        "configuration",
        "jobs",
        "plugins",
        "providers",
        "registries",
        "ssh",
    ] {
        let text = fs::read_to_string(docs.join(page).with_extension("md")).unwrap();
        let examples = Vec::from_iter(
            text.split("```")
                .filter_map(|block| block.strip_prefix("yaml")),
        );
        assert!(!examples.is_empty(), "{page}");
        for example in examples {
            // Most show only a part of a file.
            let mut config: Value = serde_saphyr::from_str(example).unwrap();
            if let Some(grants) = config.as_object_mut().unwrap().remove("grants") {
                config["provider"]["grants"] = grants;
            }
            config["cluster"] = "manual".into();
            if config["provider"]["plugin"].is_null() {
                config["provider"]["plugin"] = "local".into();
            }
            Project::new()
                .load(config.to_string())
                .unwrap_or_else(|error| panic!("{page}: {error}"));
        }
    }
}

#[test]
fn file_saved_in_any_usual_way_gives_the_clean_result() {
    let project = Project::new();
    let clean = project.load(CLEAN).unwrap();
    fs::write(project.path("namespace.txt"), "research\r\n").unwrap();
    let marked = format!("\u{feff}{CLEAN}");
    let json: Value = serde_saphyr::from_str(CLEAN).unwrap();
    let variants: [Vec<u8>; _] = [
        marked.clone().into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        with("\n", "\r\n").into(),
        format!("#\u{a0}a comment\n---\n{CLEAN}").into(),
        serde_json::to_vec_pretty(&json).unwrap(),
        with("head: {", "head: &head {")
            .replace("    config: {image: python}", "    <<: *head")
            .into(),
        with("count: 2", "count: '2'")
            .replace("version: 1", "version: \"1\"")
            .into(),
        with("version: 1\n", "").into(),
        with("delete: true", "delete: yes\n    exclude:\n    upload:").into(),
        with("5m", "300").into(),
        with("5m", "300s").into(),
        with("5MB", "5000000").into(),
    ];
    for variant in variants {
        assert_eq!(
            project.load(&variant).unwrap(),
            clean,
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
    let file = project.path("namespace.txt");
    for (variant, source, inclusion) in [
        (
            with("count: 2", "count: {$env: WORKERS}"),
            "$env WORKERS",
            "reads the variable WORKERS into node_types.worker.count",
        ),
        (
            with("research", "{$file: namespace.txt}"),
            "$file namespace.txt",
            &format!(
                "reads the file {} into provider.config.namespace",
                file.display()
            ),
        ),
    ] {
        let included = [source.to_owned()].into();
        let inclusions = [inclusion.to_owned()].into();
        let expected = Config {
            included,
            inclusions,
            ..clean.clone()
        };
        assert_eq!(project.load(variant.as_bytes()).unwrap(), expected);
    }
}

#[test]
fn paths_start_at_the_file_or_the_home() {
    let project = Project::new();
    let text = with("./results", "~/results\n    policy: {plugin: ~/p.wasm}")
        .replace("kubernetes", "./k.wasm");
    let config = project.load(text).unwrap();
    assert_eq!(
        config.provider.plugin,
        PluginSource::File(project.path("k.wasm"))
    );
    assert_eq!(
        config.sync["results"].to,
        Place::Driver("/home/ada/results".into())
    );
    assert_eq!(
        config.sync["results"].policy().plugin,
        PluginSource::File("/home/ada/p.wasm".into())
    );
}

#[test]
fn plugin_config_keeps_words_as_words_and_modes_as_octal() {
    let config = Project::new().load(with(
        "{namespace: research}",
        "{a: on, b: '7', 8080: true, mode: 0755}",
    ));
    assert_eq!(
        config.unwrap().provider.config,
        json!({"a": "on", "b": "7", "8080": true, "mode": 0o755})
    );
}

#[test]
fn name_of_digits_is_kept_as_written() {
    let config = Project::new()
        .load(with("tuning", "'010'").replace("worker:", "007:"))
        .unwrap();
    assert_eq!(config.cluster, "010");
    assert_eq!(Vec::from_iter(config.node_types.keys()), ["007", "head"]);
}

#[test]
fn mistake_is_refused_with_its_file_line_and_remedy() {
    let cases = [
        (
            "    count: 2",
            "    cuont: 2",
            ":9: node_types.worker: unknown key `cuont`. Did you mean `count`?",
        ),
        (
            "node_types",
            "nodeTypes",
            ":6: unknown key `nodeTypes`. Did you mean `node_types`?",
        ),
        (
            "delete",
            "mirror",
            ":15: sync.results: unknown key `mirror`. Choose from: from, to, upload",
        ),
        (
            "route: exec",
            "route: exce",
            ":16: sync.results.route: unknown value `exce`. Did you mean `exec`?",
        ),
        (
            "route: exec",
            "delete: false",
            ":16: the key `delete` is repeated",
        ),
        (
            "count: 2",
            "count: -1",
            ":9: node_types.worker.count: expected a whole number, 0 or more",
        ),
        (
            "    to: ./results\n",
            "",
            "sync.results: the key `to` is missing",
        ),
        (
            "delete: true",
            "exclude: '*.tmp'",
            ":15: sync.results.exclude: expected a list",
        ),
        (
            "delete: true",
            "upload: ftp://host/x",
            ":15: sync.results.upload: ftp:// is not supported",
        ),
        (
            "delete: true",
            "upload: ./copy",
            ":15: sync.results.upload: `./copy` is not a bucket",
        ),
        (
            "5MB",
            "fast",
            ":17: sync.results.bandwidth: `fast` is not a rate",
        ),
        (
            "tuning",
            "my cluster",
            ":2: cluster: `my cluster` is not a valid name",
        ),
        (
            "tuning",
            "010",
            ":2: cluster: expected text (put it in quotes), but found a number",
        ),
        (
            "./results",
            "007",
            ":14: sync.results.to: expected text (put it in quotes)",
        ),
        (
            "delete: true",
            "exclude: [0x10]",
            ":15: sync.results.exclude: expected text (put it in quotes)",
        ),
        (
            "  worker:",
            "  ../worker:",
            ":8: node_types: `../worker` is not a valid name",
        ),
        (
            "version: 1",
            "version: 2\nnew_key: 1",
            ":1: this nodeferry cannot read version 2. Upgrade",
        ),
        (
            "research",
            "{$env: UNSET}",
            ":5: the variable UNSET is not set",
        ),
        ("research", "{$file: absent}", "absent: cannot read it"),
        (
            "research",
            "{$env: HOME, or: x}",
            ":5: write {$file: PATH} or {$env: NAME}",
        ),
        (
            "\"*:/tmp/results\"",
            "*:/tmp/results",
            ":13: a value that starts with `*` needs quotes",
        ),
        ("limits", "---\nlimits", "a second document"),
        (
            "version",
            "```yaml\nversion",
            ":1: this is a Markdown code fence",
        ),
        (
            "  plugin",
            "\tplugin",
            ":4: this line is indented with a tab",
        ),
        (
            "cluster: ",
            "cluster:\u{a0}",
            ":2: this line has a non-breaking",
        ),
        (
            "    count",
            "\u{a0} \u{a0} count",
            ":9: this line has a non-breaking",
        ),
        (
            "./results",
            "./results\u{a0}",
            ":14: this line has a non-breaking",
        ),
        (
            "2\n    config: {image: ",
            "2\n    config: {image:\u{a0}",
            ":10: this line has a non-breaking",
        ),
    ];
    for (old, new, expected) in cases {
        let message = refusal(with(old, new));
        assert!(
            message.starts_with("project/nodeferry.yaml:") && message.contains(expected),
            "{new}: {message}"
        );
    }
}

#[test]
fn refusal_does_not_quote_a_variable() {
    assert!(!refusal(with("count: 2", "count: {$env: SECRET}")).contains("hunter2"));
}

#[test]
fn endless_input_is_refused() {
    assert!(refusal(vec![b'#'; 5 << 20]).contains("limit of 4 MiB"));
    assert!(refusal(with("research", "{$file: /dev/zero}")).contains("limit of 4 MiB"));
    assert!(
        refusal(with(
            "research",
            &format!("{}{}", "[".repeat(100), "]".repeat(100))
        ))
        .contains("too deeply")
    );
    let laughs: String = (1..30)
        .map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1))
        .collect();
    assert!(refusal(format!("a0: &a0 x\n{laughs}")).contains("expands too far"));
}

#[test]
fn selector_narrows_an_adoption_and_is_refused_elsewhere() {
    let selection = Selection {
        namespace: Some("other".into()),
        selector: Some("role=worker".into()),
    };
    let adopting = Project::new()
        .load(with("research", "research, selector: app=ray"))
        .unwrap();
    let selected = adopting.select(selection.clone()).unwrap();
    assert_eq!(
        selected.provider.config,
        json!({"namespace": "other", "selector": "app=ray,role=worker"})
    );
    assert_eq!(
        Project::new()
            .load(CLEAN)
            .unwrap()
            .select(selection)
            .unwrap_err()
            .kind(),
        ErrorKind::Usage
    );
}
