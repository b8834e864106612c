//! Reads the slot, and gathers its messages into deliveries.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime};

use bytes::{Buf, Bytes};
use pagewake_etl_core::driver::transport::no_answer;
use pagewake_etl_core::driver::{
    BACKLOG_AGE, Boundary, ChangeStream, DELIVERY_BYTES, Delivery, LogSpan, Step, Transaction,
};
use pagewake_etl_core::error::{Error, ErrorKind, Result};
use pg_walstream::protocol::{LogicalReplicationMessage as Message, parse_keepalive_message};
use pg_walstream::{LogicalReplicationParser, format_lsn};

use super::position::{self, Position};
use super::values::{Gathered, Relation};
use super::wire::{Wire, for_at_most, unexpected};
use super::{login, publications, slot};
use crate::postgresql::connection::Connection;
use crate::postgresql::parameters::Parameters;

/// A tag, two positions and a time come before each message of the plugin.
const DATA_HEADER_BYTES: usize = 25;
/// The server counts time from 2000.
const EPOCH: Duration = Duration::from_secs(946_684_800);

const IDLE_WAIT: Duration = Duration::from_millis(50);
/// Transactions that follow each other this closely share a delivery, for at most this long.
const GATHER_WAIT: Duration = Duration::from_micros(1);
const GATHER_LIMIT: Duration = Duration::from_millis(5);
const ANSWER_EVERY: Duration = Duration::from_secs(1);
/// Each answer asks for a sign of life, which even a busy server gives every half minute.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

pub(super) struct Stream {
    wire: Wire,
    /// For the values that only the server can convert.
    connection: Connection,
    parser: LogicalReplicationParser,
    relations: Vec<Relation>,
    by_oid: HashMap<u32, usize>,
    /// The table that the last message described.
    announced: Option<usize>,
    position: Position,
    delivered: u64,
    until: u64,
    confirmed: u64,
    in_transaction: bool,
    committed_at: Option<SystemTime>,
    answered: Instant,
    heard: Instant,
    gathered: BTreeMap<usize, Gathered>,
    steps: Vec<Step>,
}

impl Stream {
    pub fn open(server: &Parameters, tx: &mut dyn Transaction, span: &LogSpan<'_>) -> Result<Self> {
        let (mut from, server_start) = (Position::parse(span.after)?, position::server_start(tx)?);
        if std::mem::replace(&mut from.server_start, server_start) != server_start {
            Self::verify(server, tx, span.follower, from)?;
        }
        let until = span.until.map_or(Ok(u64::MAX), position::lsn)?;
        let mut stream = Self::start(server, tx, span.follower, from, until)?;
        for (index, table) in span.tables.iter().enumerate() {
            let relation = Relation::describe(tx, &stream.connection, table)?;
            stream.by_oid.insert(relation.oid, index);
            stream.relations.push(relation);
        }
        Ok(stream)
    }

    /// Reads again what the slot still has before `saved`, which has to end with the same commit.
    fn verify(
        server: &Parameters,
        tx: &mut dyn Transaction,
        name: &str,
        saved: Position,
    ) -> Result<()> {
        let confirmed = slot::confirmed(tx, name)?.unwrap_or(0).min(saved.lsn);
        let from = match saved.last_commit {
            (end, _) if end <= confirmed => Position {
                lsn: confirmed,
                ..saved
            },
            _ => Position::of_snapshot(confirmed, saved.server_start),
        };
        let mut stream = Self::start(server, tx, name, from, saved.lsn)?;
        while stream.position.lsn < saved.lsn {
            stream.next()?;
        }
        match stream.position.last_commit == saved.last_commit {
            true => Ok(()),
            false => Err(Error::log_lost(
                "the server has restarted, and its log may not be the one that was read",
            )),
        }
    }

    fn start(
        server: &Parameters,
        tx: &mut dyn Transaction,
        name: &str,
        from: Position,
        until: u64,
    ) -> Result<Self> {
        let connection = server.open()?;
        connection.apply_session_settings()?;
        let command = format!(
            "START_REPLICATION SLOT {name} LOGICAL {} \
             (proto_version '1', publication_names '{}', binary 'true')",
            format_lsn(from.lsn),
            publications::names(name).join(",")
        );
        let (mut wire, started) = (login::connect(server)?, Instant::now());
        wire.query(&command, &mut for_at_most(server.timeout))?;
        // The server would silently start later. Only now can nobody else move the slot.
        if !slot::has(tx, name, from.lsn)? {
            return Err(Error::log_lost(format!("the slot {name} has moved on")));
        }
        Ok(Self {
            wire,
            connection,
            parser: LogicalReplicationParser::with_protocol_version(1),
            relations: Vec::new(),
            by_oid: HashMap::new(),
            announced: None,
            position: from,
            delivered: from.lsn,
            until,
            confirmed: 0,
            in_transaction: false,
            committed_at: None,
            answered: started,
            heard: started,
            gathered: BTreeMap::new(),
            steps: Vec::new(),
        })
    }

    /// Tells the server what it may forget, and asks how far it has read its log.
    fn answer(&mut self, asks: bool) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let micros = now.saturating_sub(EPOCH).as_micros() as u64;
        let words =
            [self.position.lsn, self.confirmed, self.confirmed, micros].map(u64::to_be_bytes);
        self.answered = Instant::now();
        self.wire
            .send_data(&[b"r", words.as_flattened(), &[asks.into()]].concat())
    }

    fn take(&mut self, mut data: Bytes) -> Result<()> {
        self.heard = Instant::now();
        match data.first() {
            Some(b'k') => {
                let keepalive = parse_keepalive_message(&data).map_err(|_| unexpected())?;
                if !self.in_transaction {
                    self.position.lsn = self.position.lsn.max(keepalive.wal_end.min(self.until));
                }
                match keepalive.reply_requested {
                    true => self.answer(false),
                    false => Ok(()),
                }
            }
            Some(b'w') if data.len() > DATA_HEADER_BYTES => {
                let sent_at = (&data[DATA_HEADER_BYTES - 8..]).get_i64();
                let parsed = self
                    .parser
                    .parse_wal_message_bytes(data.split_off(DATA_HEADER_BYTES));
                self.gather(parsed.map_err(|_| unexpected())?.message, sent_at);
                Ok(())
            }
            _ => Err(unexpected()),
        }
    }

    /// The changes of a followed table.
    fn table(&mut self, oid: u32) -> Option<&mut Gathered> {
        Some(self.gathered.entry(*self.by_oid.get(&oid)?).or_default())
    }

    fn gather(&mut self, message: Message, sent_at: i64) -> Option<()> {
        let root = match message {
            Message::Type { .. } => None,
            _ => self.announced.take(),
        };
        match message {
            Message::Begin { final_lsn, .. } if final_lsn >= self.until => {
                self.position.lsn = self.until
            }
            Message::Begin { .. } => self.in_transaction = true,
            Message::Commit {
                end_lsn, timestamp, ..
            } => {
                // Both times are the server's, so its clock need not agree with ours.
                let age =
                    Duration::from_micros(sent_at.saturating_sub(timestamp).max(0).unsigned_abs());
                self.committed_at = SystemTime::now().checked_sub(age);
                self.wire.lets_gather = age > BACKLOG_AGE;
                (self.position.lsn, self.in_transaction) = (end_lsn, false);
                self.position.last_commit = (end_lsn, timestamp);
            }
            Message::Relation {
                relation_id,
                replica_identity,
                columns,
                ..
            } => {
                self.steps.push(Step::Recheck);
                let Some(&index) = self.by_oid.get(&relation_id) else {
                    // A partition is described after its table. Its rows left with it, if it has.
                    let root = root
                        .filter(|&root| !self.relations[root].partitions.contains(&relation_id));
                    self.steps.extend(root.map(Step::Stale));
                    return None;
                };
                self.announced = Some(index);
                if !self.relations[index].announce(replica_identity, &columns) {
                    self.steps.push(Step::Stale(index));
                }
            }
            Message::Insert { relation_id, tuple } => self.table(relation_id)?.insert(tuple),
            Message::Update {
                relation_id,
                old_tuple,
                new_tuple,
                ..
            } => self.table(relation_id)?.update(old_tuple, new_tuple),
            Message::Delete {
                relation_id,
                old_tuple,
                ..
            } => self.table(relation_id)?.delete(old_tuple),
            Message::Truncate { relation_ids, .. } => {
                for oid in relation_ids {
                    self.table(oid).map(Gathered::truncate);
                }
            }
            _ => {}
        }
        Some(())
    }

    fn deliver(&mut self) -> Result<Delivery> {
        let mut steps = std::mem::take(&mut self.steps);
        for (index, gathered) in std::mem::take(&mut self.gathered) {
            steps.push(
                match self.relations[index].convert(&self.connection, index, gathered) {
                    Ok(changes) => Step::Rows(changes),
                    Err(error) if error.kind() == ErrorKind::Failed => Step::Stale(index),
                    Err(error) => return Err(error),
                },
            );
        }
        let end = (!self.in_transaction).then(|| {
            self.delivered = self.position.lsn;
            Boundary {
                position: self.position.to_string(),
                committed_at: self.committed_at.take(),
                is_last: self.position.lsn >= self.until,
            }
        });
        Ok(Delivery { steps, end })
    }
}

impl ChangeStream for Stream {
    fn next(&mut self) -> Result<Option<Delivery>> {
        let (mut bytes, mut first) = (0, None);
        loop {
            let has_boundary = !self.in_transaction && self.position.lsn > self.delivered;
            let is_overdue = || first.is_some_and(|at: Instant| at.elapsed() > GATHER_LIMIT);
            // Half of the room is left for the last transaction, so that deliveries end between two.
            let is_full = bytes > DELIVERY_BYTES >> u8::from(has_boundary);
            if self.position.lsn >= self.until || is_full || (has_boundary && is_overdue()) {
                return self.deliver().map(Some);
            }
            if self.answered.elapsed() >= ANSWER_EVERY {
                self.answer(true)?;
            }
            let wait = if has_boundary { GATHER_WAIT } else { IDLE_WAIT };
            // The server would fail at the same place again, as for text that is not in its encoding.
            let received = self
                .wire
                .receive_data(wait)
                .map_err(|error| match error.kind() {
                    ErrorKind::Failed => Error::log_lost(
                        "the server has failed to decode its log, and its own log says why",
                    ),
                    _ => error,
                });
            match received? {
                Some(data) => {
                    bytes += data.len();
                    first.get_or_insert_with(Instant::now);
                    self.take(data)?;
                }
                None if has_boundary || !self.gathered.is_empty() => {
                    return self.deliver().map(Some);
                }
                None if self.heard.elapsed() > SILENCE_LIMIT => {
                    return Err(no_answer(SILENCE_LIMIT));
                }
                None => return Ok(None),
            }
        }
    }

    fn confirm(&mut self, position: &str) -> Result<()> {
        self.confirmed = position::lsn(position)?;
        self.answer(false)
    }
}
