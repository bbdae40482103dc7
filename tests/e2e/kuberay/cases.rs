//! The CodeFlare SDK's cases in `tests/manifests`, and KubeRay's samples.

use super::platform::Older;
use super::*;

/// The name in `16-empty-name` is generated.
const RECORDED_NAME: &str = "appwrapper-11111111-2222-4333-8444-555555555555";

struct Case {
    name: String,
    context: Value,
    written_to: Option<String>,
}

fn cases() -> Vec<Case> {
    let index = read_yaml(&repository("tests/manifests/index.yaml"));
    let case = |entry: &Value| {
        let name = entry["case"].as_str().unwrap().to_owned();
        let context = repository(&format!("tests/manifests/{name}/context.yaml"));
        let context = if context.exists() {
            read_yaml(&context)
        } else {
            Value::Null
        };
        let is_changed = correction(&name).get("error").is_none() && !correction(&name).is_null();
        assert_eq!(
            is_changed,
            !entry["sdk_bug"].is_null(),
            "only a defect of the SDK is corrected: {name}"
        );
        Case {
            name,
            context,
            written_to: entry["written_to"]
                .as_str()
                .map(|path| path.replace('~', "../home")),
        }
    };
    index.as_array().unwrap().iter().map(case).collect()
}

fn correction(case: &str) -> Value {
    read_yaml(&repository("tests/manifests/corrections.yaml"))[case].clone()
}

impl Case {
    fn expected(&self) -> Value {
        let correction = correction(&self.name);
        let like = correction["like"]
            .as_str()
            .map_or(format!("{}/expected.yaml", self.name), str::to_owned);
        let mut expected = read_yaml(&repository("tests/manifests").join(like));
        for (pointer, value) in correction["set"].as_object().into_iter().flatten() {
            let (parent, key) = pointer.rsplit_once('/').unwrap();
            match expected.pointer_mut(parent).unwrap() {
                Value::Array(items) => items[key.parse::<usize>().unwrap()] = value.clone(),
                object => object[key.replace("~1", "/")] = value.clone(),
            }
        }
        expected
    }

    /// Returns the YAML, unless the case is of an error. `namespace` stands in for the case's own.
    fn check(&self, mut sandbox: Sandbox, namespace: &str, flags: &[&str]) -> Option<String> {
        self.context["NB_PREFIX"]
            .as_str()
            .inspect(|prefix| sandbox.set("NB_PREFIX", prefix));
        if self.context["output_dir_exists"] == true {
            fs::create_dir_all(sandbox.path("../home/.codeflare/resources")).unwrap();
        }
        let mut command = sandbox.command(&["manifest"]);
        command
            .arg(repository(&format!(
                "tests/manifests/{}/config.yaml",
                self.name
            )))
            .args(flags);
        let own = self.context["current_namespace"].as_str();
        let output = command
            .args(own.is_none().then(|| format!("--namespace={namespace}")))
            .run();
        if let Some(cause) = correction(&self.name)["error"].as_str() {
            assert!(
                output.code != Some(0) && output.stdout.is_empty(),
                "{output}"
            );
            output.says(&cause.replace("research", namespace));
            return None;
        }
        let printed = output.ok().text();
        assert_eq!(
            printed.is_empty(),
            self.written_to.is_some(),
            "{}",
            self.name
        );
        let yaml = self
            .written_to
            .as_ref()
            .map_or(printed, |file| sandbox.read(file));
        let [made] = &documents(&yaml)[..] else {
            panic!("{}: {yaml}", self.name)
        };
        let generated = made["metadata"]["name"].as_str().unwrap();
        assert!(
            self.context["uuid"].is_null() || generated.len() == RECORDED_NAME.len(),
            "{generated}"
        );
        let expected = self
            .expected()
            .to_string()
            .replace(RECORDED_NAME, generated);
        let expected = expected.replace(
            &format!("\"{}\"", own.unwrap_or("research")),
            &format!("\"{namespace}\""),
        );
        assert_eq!(
            *made,
            serde_json::from_str::<Value>(&expected).unwrap(),
            "{}",
            self.name
        );
        Some(yaml)
    }
}

/// Has the server check each object strictly, and the RayCluster inside each wrapper.
fn assert_accepted(namespace: &Namespace, outputs: &[String]) {
    let objects = documents(&outputs.join("---\n"));
    let wrapped: Vec<_> = objects
        .iter()
        .filter_map(|object| object.pointer("/spec/components/0/template"))
        .collect();
    let inner = wrapped.iter().map(|cluster| format!("{cluster}\n"));
    let all = outputs
        .iter()
        .cloned()
        .chain(inner)
        .collect::<Vec<_>>()
        .join("---\n");
    let mut create = namespace.kubectl(&[]);
    // Without the harness's own -n, since the objects name their namespaces.
    create.args([
        "--namespace=",
        "create",
        "--dry-run=server",
        "--validate=strict",
        "-o",
        "name",
        "-f",
        "-",
    ]);
    let accepted = create.run_with(all.as_bytes()).ok().text();
    assert_eq!(accepted.lines().count(), objects.len() + wrapped.len());
}

#[test]
fn each_case_without_a_queue_is_right_with_no_cluster_at_all() {
    let unqueued: Vec<_> = cases()
        .into_iter()
        .filter(|case| case.context["local_queues"].is_null())
        .collect();
    assert_eq!(unqueued.len(), 18);
    for case in unqueued {
        case.check(Sandbox::new(), "research", &["--offline"]);
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn each_case_is_right_and_the_server_accepts_it() {
    let (shared, mut queued, mut outputs) = (namespace(), Vec::new(), Vec::new());
    let without_kueue = Older::lacking(&["kueue.x-k8s.io"]);
    for case in cases() {
        let home = match case.context["local_queues"].as_array() {
            Some(queues) => {
                queued.push(namespace());
                queues
                    .iter()
                    .for_each(|queue| create_queue(queued.last().unwrap(), queue));
                queued.last().unwrap()
            }
            None => &shared,
        };
        let has_kueue = case.context["local_queues_http_status"].is_null();
        let sandbox = if has_kueue {
            home.sandbox()
        } else {
            without_kueue.sandbox(home)
        };
        outputs.extend(case.check(sandbox, &home.name, &[]));
    }
    assert_eq!(outputs.len(), 19);
    assert_accepted(&shared, &outputs);

    // The SDK's own `env` shows which CRDs did the checking.
    let mut broken = read_yaml(&repository("tests/manifests/14-envs-new/expected.yaml"));
    broken["metadata"]["namespace"] = json!(shared.name);
    let mut create = shared.kubectl(&["create", "--dry-run=server", "-f", "-"]);
    create
        .run_with(broken.to_string().as_bytes())
        .exits((!upstream("crds").is_empty()).into());
}

/// The paths in `template` that `made` lacks, or at which it has another value.
fn changes(template: &Value, made: &Value, path: &str) -> Vec<String> {
    match template {
        Value::Object(entries) if made.is_object() => entries
            .iter()
            .flat_map(|(key, part)| changes(part, &made[key], &format!("{path}/{key}")))
            .collect(),
        Value::Array(items) if made.is_array() => {
            let inside = |(index, item)| changes(item, &made[index], &format!("{path}/{index}"));
            items.iter().enumerate().flat_map(inside).collect()
        }
        _ if made.is_null() && !template.is_null() => vec![format!("{path} is lost")],
        _ => Vec::from_iter((template != made).then(|| path.to_owned())),
    }
}

#[test]
#[ignore = "needs the test cluster: run tests/run"]
fn each_sample_is_a_template_that_loses_no_field() {
    let namespace = namespace();
    let sandbox = namespace.sandbox();
    let is_a_setting = |path: &String| {
        let sized = [
            "requests/cpu",
            "requests/memory",
            "limits/cpu",
            "limits/memory",
        ];
        let counted = ["groupName", "replicas", "minReplicas", "maxReplicas"];
        path == "/metadata/name"
            || counted
                .iter()
                .any(|key| *path == format!("/spec/workerGroupSpecs/0/{key}"))
            || ["headGroupSpec", "workerGroupSpecs/0"].iter().any(|group| {
                sized.iter().any(|size| {
                    *path == format!("/spec/{group}/template/spec/containers/0/resources/{size}")
                })
            })
    };
    let mut outputs = vec![manifest(&sandbox, &json!({}), &[]).ok().text()];
    for sample in upstream("samples")
        .into_iter()
        .chain([repository("examples/kuberay/template.yaml")])
    {
        for appwrapper in [false, true] {
            let settings = json!({"name": "sample", "template": sample, "appwrapper": appwrapper});
            outputs.push(manifest(&sandbox, &settings, &[]).ok().text());
        }
        let made = documents(&outputs[outputs.len() - 2]);
        for template in documents(&fs::read_to_string(&sample).unwrap()) {
            let object = made
                .iter()
                .find(|object| object["kind"] == template["kind"])
                .unwrap();
            let mut changes = changes(&template, object, "");
            changes.retain(|path| !is_a_setting(path));
            assert_eq!(changes, [""; 0], "{}", sample.display());
        }
    }
    assert_accepted(&namespace, &outputs);
}
