//! URLs, consumers' checkpoints and SQL scripts.

use std::ffi::CString;

use pagewake_cli::internals::{is_complete, statements};
use pagewake_consumer::internals::{Saved, Source};
use pagewake_recoverylog::Location;

const PASSWORD: &str = "hunter2";

/// The input is what follows `nats://`, `s3://` or `kafka://`. Nothing connects. A URL must be shown
/// in a form that means the same, and neither that nor an error may show a password.
pub fn url(input: &[u8]) {
    let rest = String::from_utf8_lossy(input);
    // librdkafka would load the library that such an option names.
    if rest.contains(PASSWORD) || rest.contains("plugin") {
        return;
    }
    for login in [String::new(), format!("me:{PASSWORD}@")] {
        for scheme in ["nats", "s3"] {
            let shown = match Location::parse(&format!("{scheme}://{login}{rest}")) {
                Ok(location) => {
                    let stored = location.to_stored();
                    let again = Location::from_stored(&stored).map(|found| found.to_stored());
                    assert_eq!(again.as_ref(), Ok(&stored));
                    stored
                }
                Err(error) => error.to_string(),
            };
            assert!(!shown.contains(PASSWORD), "{shown}");
        }
        if let Err(error) = Source::parse(&format!("kafka://{login}{rest}"), None) {
            assert_eq!(error.kind(), pagewake_consumer::ErrorKind::Config);
            assert!(!error.to_string().contains(PASSWORD), "{error}");
        }
    }
}

/// A shard stops unless it reads back exactly the checkpoint that it has saved.
pub fn checkpoint(input: &[u8]) {
    if let Ok(saved) = serde_json::from_slice::<Saved>(input) {
        let written = serde_json::to_vec(&saved).unwrap();
        assert_eq!(serde_json::from_slice::<Saved>(&written).unwrap(), saved);
    }
}

/// The splitter must end statements just where SQLite does when it is shown each one whole.
pub fn script(input: &[u8]) {
    let found = Vec::from_iter(statements(input).map_while(Result::ok));
    assert!(found.is_sorted_by_key(|statement| statement.line));
    // For these the command has rules of its own.
    let is_plain = |text: &&str| !text.contains(['\0', '\r', '\u{feff}']);
    let Some(text) = str::from_utf8(input).ok().filter(is_plain) else {
        return;
    };
    if found.iter().any(|statement| statement.sql.starts_with('.')) {
        return;
    }
    let is_whole = |sql: &str| is_complete(&CString::new(sql).unwrap());
    let (mut expected, mut start) = (Vec::new(), 0);
    for end in text.match_indices(';').map(|(at, _)| at + 1) {
        if is_whole(&text[start..end]) {
            expected.push(&text[std::mem::replace(&mut start, end)..end]);
        }
    }
    expected.push(&text[start..]);
    // Only white space and comments leave a finished statement finished, and they are dropped.
    expected.retain(|sql| {
        let body = sql.strip_suffix(';').filter(|_| is_whole(sql));
        let endings = ["\n", " */"].map(|end| format!(";{}{end}", body.unwrap_or(sql)));
        !endings.iter().any(|sql| is_whole(sql))
    });
    let mut found = found.iter().map(|statement| &*statement.sql);
    for sql in expected {
        assert!(found.any(|own| own == sql), "{sql:?} is not found whole");
    }
}
