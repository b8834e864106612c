//! Looks for proof that NATS has damaged a log, with a plain client and none of Pagewake's code.

use pagewake_recoverylog::runtime::block_on;
use pagewake_tests::network::NatsClient;
use serde_json::json;

use super::journal::LOG_NAME;
use super::nats::{Nats, SERVERS};

/// A message that a server has stored although the condition in its own header forbade that.
pub fn fault_of(nats: &Nats) -> Option<String> {
    (0..SERVERS).find_map(|server| {
        let state = nats.replica_state(server, LOG_NAME);
        let (first, last) = (state["first_seq"].as_u64()?, state["last_seq"].as_u64()?);
        let client = NatsClient::connect(&nats.client_ports()[server..=server]);
        (first..=last).find_map(|sequence| {
            let expected = expected_predecessor(&client, sequence)?;
            (expected + 1 != sequence).then(|| {
                format!("its sequence {sequence} holds a message that could only follow {expected}")
            })
        })
    })
}

/// Any replica may answer.
fn expected_predecessor(client: &NatsClient, sequence: u64) -> Option<u64> {
    let (client, request) = (client.0.clone(), json!({ "seq": sequence }).to_string());
    let subject = format!("$JS.API.DIRECT.GET.{LOG_NAME}");
    let message = block_on(async move { client.request(subject, request.into()).await }).ok()?;
    let headers = message.headers?;
    headers
        .get("Nats-Expected-Last-Sequence")?
        .as_str()
        .parse()
        .ok()
}
