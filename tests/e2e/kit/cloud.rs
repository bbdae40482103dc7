//! The example cloud's server. Asked directly, it is the tests' witness of what a provider did.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use super::repository;
use crate::harness::{Run, Running, Sandbox};

pub(super) const TOKEN: &str = "the-clouds-secret";

pub(super) struct Cloud {
    pub(super) url: String,
    _server: Running,
}

impl Cloud {
    pub(super) fn start() -> Self {
        let mut python = Command::new("python3");
        python.arg(repository("examples/cloud/server.py")).args([
            "--port",
            "0",
            "--boot-seconds",
            "0",
        ]);
        let mut server = python.env("CLOUD_TOKEN", TOKEN).start();
        server.wait_for("listening on ");
        let url = server
            .output()
            .text()
            .trim()
            .rsplit(' ')
            .next()
            .unwrap()
            .to_owned();
        Self {
            url,
            _server: server,
        }
    }

    /// A machine that has the token, and an example's config with this cloud's address.
    pub(super) fn sandbox(&self, example: &str) -> Sandbox {
        let mut sandbox = Sandbox::new();
        sandbox.set("CLOUD_TOKEN", TOKEN);
        let config =
            std::fs::read_to_string(repository(&format!("examples/{example}/nodeferry.yaml")))
                .unwrap();
        sandbox.write(
            "nodeferry.yaml",
            config.replace("http://127.0.0.1:8642", &self.url),
        );
        sandbox
    }

    /// Those of every project.
    pub(super) fn servers(&self) -> Vec<Value> {
        self.request("GET /v1/servers", &json!({}))["servers"]
            .as_array()
            .unwrap()
            .clone()
    }

    pub(super) fn create(&self, project: &str) {
        let order = json!({"size": "small", "count": 1, "labels": {}, "request_id": "by-hand"});
        self.request(&format!("POST /v1/projects/{project}/servers"), &order);
    }

    fn request(&self, line: &str, body: &Value) -> Value {
        let (mut stream, body) = (
            TcpStream::connect(&self.url["http://".len()..]).unwrap(),
            body.to_string(),
        );
        let head = format!(
            "{line} HTTP/1.0\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: {}",
            body.len()
        );
        stream
            .write_all(format!("{head}\r\n\r\n{body}").as_bytes())
            .unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.1 20"), "{response}");
        serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}
