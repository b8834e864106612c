//! What one NATS server says about itself on its monitoring port.

use serde_json::Value;

/// No answer is `null`.
pub fn ask_monitor(port: u16, path: &str) -> Value {
    let request = minreq::get(format!("http://127.0.0.1:{port}/{path}"));
    let answer = request.with_timeout(2).send().ok();
    (answer.and_then(|answer| serde_json::from_slice(answer.as_bytes()).ok())).unwrap_or_default()
}

/// The state of the server's own copy of a stream in the shipped account, or `null`.
pub fn replica_state(port: u16, stream: &str) -> Value {
    let report = ask_monitor(port, "jsz?acc=APP&streams=true");
    let streams = report["account_details"][0]["stream_detail"].as_array();
    let found = streams
        .into_iter()
        .flatten()
        .find(|it| it["name"] == stream);
    found.map(|it| it["state"].clone()).unwrap_or_default()
}
