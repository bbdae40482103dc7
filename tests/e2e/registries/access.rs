//! Logins, and the connection that they travel over.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// The test cluster's node: an address of this machine that is not loopback.
pub(super) const NODE_ADDRESS: &str = "10.213.0.1";

#[track_caller]
fn assert_discreet(output: Output) {
    assert!(
        !format!("{}{}", output.text(), output.stderr).contains("hunter2"),
        "{output}"
    );
}

#[test]
#[ignore = "needs docker-registry and oras"]
fn login_is_read_from_dockers_config() {
    let (registry, mut user) = (Registry::with_login(), user());
    let (name, address) = (registry.name("mine:1"), registry.address.to_string());
    let remedy = format!("docker login {address}");
    user.run(&["plugin", "push", "local", &name])
        .exits(1)
        .says("wants a login")
        .says(&remedy);
    oras(
        &user,
        &format!(
            "login {address} -u {} -p {}",
            Registry::USER,
            Registry::PASSWORD
        ),
    );
    push(&user, "local", &name);
    pull(&user, &name).ok();

    user.set("DOCKER_CONFIG", "elsewhere");
    pull(&user, &name)
        .exits(1)
        .says("wants a login")
        .says(&remedy);
    let login = |password| json!({"username": Registry::USER, "password": password});
    for (docker, code, cause) in [
        (
            json!({"auths": {format!("http://{address}/v2/"): login(Registry::PASSWORD)}}),
            0,
            "",
        ),
        (
            json!({"auths": {"127.0.0.1:1": login(Registry::PASSWORD)}}),
            1,
            "wants a login",
        ),
        (
            json!({"auths": {&address: login("hunter2")}}),
            1,
            "refuses your login",
        ),
        (
            json!({"auths": {&address: "hunter2"}}),
            2,
            "elsewhere/config.json is not a valid Docker config",
        ),
    ] {
        user.write("elsewhere/config.json", docker.to_string());
        assert_discreet(
            user.run(&["plugin", "pull", &name, "--verbose"])
                .exits(code)
                .says(cause),
        );
    }
}

#[test]
#[ignore = "needs docker-registry"]
fn login_comes_from_a_credential_helper() {
    let (registry, mut user) = (Registry::with_login(), user());
    let (name, address) = (registry.name("mine:1"), registry.address.to_string());
    user.set(
        "PATH",
        format!("{}:/usr/bin:/bin", user.path("bin").display()),
    );
    user.set(
        "VAULT",
        json!({"Username": Registry::USER, "Secret": Registry::PASSWORD}).to_string(),
    );
    for (helper, script) in [
        (
            "good",
            format!(r#"[ "$1 $(cat)" = "get {address}" ] && echo "$VAULT""#),
        ),
        (
            "empty",
            "echo credentials not found in native keychain; exit 1".to_owned(),
        ),
        (
            "broken",
            "echo hunter2; echo hunter2 >&2; exit 7".to_owned(),
        ),
    ] {
        let path = user.write(
            format!("bin/docker-credential-{helper}"),
            format!("#!/bin/sh\n{script}\n"),
        );
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    for (docker, code, cause) in [
        (
            json!({"credsStore": "good", "auths": {&address: {}}}),
            0,
            "",
        ),
        (
            json!({"credsStore": "broken", "credHelpers": {&address: "good"}}),
            0,
            "",
        ),
        (json!({"credsStore": "empty"}), 1, "wants a login"),
        (
            json!({"credsStore": "broken"}),
            1,
            "docker-credential-broken ended with exit status: 7",
        ),
        (
            json!({"credsStore": "absent"}),
            1,
            "docker-credential-absent cannot be run",
        ),
    ] {
        user.write("../home/.docker/config.json", docker.to_string());
        assert_discreet(
            user.run(&["plugin", "push", "local", &name, "--verbose"])
                .exits(code)
                .says(cause),
        );
    }
}

#[test]
#[ignore = "needs docker-registry, and the test cluster's network"]
fn registry_off_loopback_needs_tls_with_a_trusted_certificate() {
    let mut user = user();
    let plain = Registry::start_with(NODE_ADDRESS, |_, _| {});
    user.run(&["plugin", "push", "local", &plain.name("mine:1")])
        .exits(1)
        .says("over HTTPS");

    for arguments in [
        "-subj /CN=authority -keyout ca.key -out ca.crt".to_owned(),
        format!(
            "-subj /CN=registry -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt \
             -addext subjectAltName=IP:{NODE_ADDRESS} -addext basicConstraints=CA:FALSE"
        ),
    ] {
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1";
        user.program("openssl")
            .args(request.split(' ').chain(arguments.split(' ')))
            .run()
            .ok();
    }
    let secure = Registry::start_with(NODE_ADDRESS, |_, config| {
        config["http"]["tls"] =
            json!({"certificate": user.path("tls.crt"), "key": user.path("tls.key")});
    });
    let name = secure.name("mine:1");
    user.run(&["plugin", "push", "local", &name])
        .exits(1)
        .says("UnknownIssuer");
    user.set("SSL_CERT_FILE", user.path("ca.crt"));
    push(&user, "local", &name);
    pull(&user, &name).ok();
}

#[test]
#[ignore = "needs docker-registry"]
fn loopback_registry_is_never_reached_through_a_proxy() {
    let (registry, mut proxy, mut user) = (Registry::start(), Registry::start(), user());
    proxy.stop();
    user.set("http_proxy", format!("http://{}", proxy.address));
    push(&user, "local", &registry.name("mine:1"));
}
