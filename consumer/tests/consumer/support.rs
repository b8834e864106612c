//! A broker with a stream of orders, and a consumer that totals them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use pagewake::Store;
use pagewake::rusqlite::types::FromSql;
use pagewake_consumer::{BoxError, Consumer, Message, Node, Role, Transaction};
use pagewake_tests::network::{Nats, NatsClient, eventually};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::message::Headers;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS totals (item TEXT PRIMARY KEY, sold INTEGER)";
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Prime, so that every partition has results.
const RESULT_EVERY: u64 = 11;

pub type Totals = BTreeMap<String, i64>;

pub struct Bus {
    pub nats: Nats,
    pub client: NatsClient,
    pub kafka: Option<(BaseProducer, MockCluster<'static, DefaultProducerContext>)>,
    pub partitions: u32,
    pub directory: TempDir,
}

/// One published result.
#[derive(Clone, Debug, PartialEq)]
pub struct Published {
    pub identity: String,
    pub text: String,
}

pub fn order(id: u64) -> Value {
    json!({ "id": id, "item": format!("item {}", id % 97), "count": id % 7 + 1 })
}

/// Adds an order to its item's total, and emits that total for some of the orders.
pub fn add_up(txn: &Transaction<'_>, message: &Message) -> Result<(), BoxError> {
    let order: Value = serde_json::from_slice(message.value())?;
    let (id, item) = (order["id"].as_u64().ok_or("no id")?, order["item"].as_str());
    let sql = "INSERT INTO totals VALUES (?1, ?2)
               ON CONFLICT DO UPDATE SET sold = sold + ?2 RETURNING sold";
    let values = (item, order["count"].as_i64());
    let sold: i64 = (txn.prepare_cached(sql)?).query_row(values, |row| row.get(0))?;
    if id % RESULT_EVERY == 0 {
        txn.emit(
            "results.all",
            format!("{} {id} {sold}", message.partition()),
        )?;
    }
    Ok(())
}

pub fn consumer(source: &str, log: &str, partitions: u32) -> Consumer {
    let consumer = Consumer::new("totals", source).schema(SCHEMA);
    match source.starts_with("nats") {
        true => consumer.partitions(partitions, "orders.{partition}"),
        false => consumer.log(log),
    }
}

impl Bus {
    pub fn nats(partitions: u32) -> Self {
        Self::jetstream(Nats::single(), partitions, json!({ "storage": "memory" }))
    }

    pub fn jetstream(nats: Nats, partitions: u32, mut settings: Value) -> Self {
        let bus = Self::new(nats, partitions);
        bus.client.create_stream("orders", settings.clone());
        settings["duplicate_window"] = json!(Duration::from_secs(3600).as_nanos() as u64);
        bus.client.create_stream("results", settings);
        bus
    }

    /// The shards' logs are on NATS all the same.
    pub fn kafka(partitions: u32) -> Self {
        let mut bus = Self::new(Nats::single(), partitions);
        bus.replace_kafka();
        bus
    }

    fn new(nats: Nats, partitions: u32) -> Self {
        Self {
            client: nats.client(),
            nats,
            kafka: None,
            partitions,
            directory: TempDir::new().unwrap(),
        }
    }

    /// Starts a cluster whose topics are empty.
    pub fn replace_kafka(&mut self) {
        let cluster = MockCluster::new(3).unwrap();
        let orders = ("orders", self.partitions as i32);
        for (topic, count) in [orders, ("results.all", 4), ("pagewake.totals.nodes", 1)] {
            cluster.create_topic(topic, count, 3).unwrap();
        }
        self.use_kafka(cluster);
    }

    pub fn restart_kafka(&mut self) {
        let (_, cluster) = self.kafka.take().unwrap();
        (1..=3).for_each(|broker| cluster.broker_down(broker).unwrap());
        (1..=3).for_each(|broker| cluster.broker_up(broker).unwrap());
        self.use_kafka(cluster);
    }

    fn use_kafka(&mut self, cluster: MockCluster<'static, DefaultProducerContext>) {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers());
        config.set("enable.idempotence", "true");
        self.kafka = Some((config.create().unwrap(), cluster));
    }

    /// The broker's URL, without a stream.
    pub fn servers(&self) -> String {
        match &self.kafka {
            Some((_, cluster)) => format!("kafka://{}", cluster.bootstrap_servers()),
            None => self.nats.url("").trim_end_matches('/').into(),
        }
    }

    pub fn source(&self) -> String {
        format!("{}/orders", self.servers())
    }

    pub fn consumer(&self, node: &str) -> Consumer {
        consumer(&self.source(), &self.nats.url("totals"), self.partitions)
            .directory(self.directory.path().join(node))
    }

    /// Runs a node until it has caught up.
    pub fn catch_up(&self) -> pagewake_consumer::Result<()> {
        self.consumer("a").once(true).start(add_up)?.wait()
    }

    pub fn send(&self, ids: Range<u64>) {
        let partition = |id| (id % u64::from(self.partitions)) as u32;
        self.send_raw(ids.map(|id| (partition(id), order(id).to_string().into_bytes())));
    }

    pub fn send_raw(&self, messages: impl IntoIterator<Item = (u32, Vec<u8>)>) {
        let messages = messages.into_iter();
        let Some((producer, _)) = &self.kafka else {
            let addressed = messages.map(|(to, value)| (format!("orders.{to}"), value));
            return self.client.publish_all(addressed);
        };
        for (partition, value) in messages {
            let record = BaseRecord::to("orders").partition(partition as i32);
            producer.send(record.key("a key").payload(&value)).unwrap();
            producer.poll(Duration::ZERO);
        }
        producer.flush(PATIENCE).unwrap();
    }

    /// For each partition: its totals, and its results in order.
    pub fn expected(&self, ids: Range<u64>) -> Vec<(Totals, Vec<String>)> {
        let mut shards = vec![(Totals::new(), Vec::new()); self.partitions as usize];
        for id in ids {
            let (order, partition) = (order(id), id % u64::from(self.partitions));
            let (totals, results) = &mut shards[partition as usize];
            let item = order["item"].as_str().unwrap().to_owned();
            let sold = totals.entry(item).or_default();
            *sold += order["count"].as_i64().unwrap();
            if id % RESULT_EVERY == 0 {
                results.push(format!("{partition} {id} {sold}"));
            }
        }
        shards
    }

    /// Reads a shard from its log alone.
    pub fn query<K: FromSql, V: FromSql>(&self, partition: u32, sql: &str) -> Vec<(K, V)> {
        let directory = TempDir::new().unwrap();
        let log = self.nats.url(&format!("totals-{partition}"));
        let reader = Store::builder(directory.path()).log(log).open_read_only();
        pairs(&reader.unwrap().connect().unwrap(), sql)
    }

    pub fn totals(&self, partition: u32) -> Totals {
        Totals::from_iter(self.query(partition, "SELECT item, sold FROM totals"))
    }

    /// As the broker holds them.
    pub fn results(&self) -> Vec<Published> {
        let Some((_, cluster)) = &self.kafka else {
            return self.client.read_all("results", |message| Published {
                identity: (message.headers.unwrap().get("Nats-Msg-Id").unwrap()).to_string(),
                text: String::from_utf8(message.payload.into()).unwrap(),
            });
        };
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", cluster.bootstrap_servers());
        config
            .set("group.id", "test")
            .set("fetch.wait.max.ms", "10");
        let reader: BaseConsumer = config.set("enable.partition.eof", "true").create().unwrap();
        let mut all = TopicPartitionList::new();
        all.add_partition_range("results.all", 0, 3);
        all.set_all_offsets(Offset::Beginning).unwrap();
        reader.assign(&all).unwrap();
        let (mut results, mut ended) = (Vec::new(), std::collections::BTreeSet::new());
        while ended.len() < 4 {
            let text = |bytes: Option<&[u8]>| String::from_utf8(bytes.unwrap().into()).unwrap();
            // An event of the client's own ends a poll early.
            match eventually("a result", || reader.poll(Duration::from_secs(1))) {
                Ok(message) => results.push(Published {
                    identity: text(message.headers().unwrap().get(0).value),
                    text: text(message.payload()),
                }),
                Err(rdkafka::error::KafkaError::PartitionEOF(number)) => drop(ended.insert(number)),
                Err(error) => panic!("{error}"),
            }
        }
        results
    }

    /// The totals are exact, and the results are there once and in order. Kafka keeps repeats, so
    /// there each is dropped as a reader would, by its identity.
    pub fn assert_exact(&self, ids: Range<u64>) {
        let (mut results, mut seen) = (self.results(), BTreeMap::new());
        results.retain(
            |result| match seen.insert(result.identity.clone(), result.text.clone()) {
                Some(earlier) => {
                    assert!(self.kafka.is_some(), "{result:?} is repeated");
                    assert_eq!(earlier, result.text);
                    false
                }
                None => true,
            },
        );
        for (partition, (totals, expected)) in (0..).zip(self.expected(ids)) {
            assert_eq!(self.totals(partition), totals, "shard {partition}");
            let texts = results.iter().map(|result| result.text.clone());
            let own = texts.filter(|text| text.starts_with(&format!("{partition} ")));
            assert_eq!(Vec::from_iter(own), expected, "shard {partition}");
        }
    }

    /// Waits until running nodes have published the result of the last of these orders.
    pub fn await_results(&self, ids: Range<u64>) {
        let expected = ids.filter(|id| id % RESULT_EVERY == 0).count() as u64;
        let count = || match self.kafka {
            None => self.client.count("results"),
            Some(_) => {
                let identities = self.results().into_iter().map(|result| result.identity);
                std::collections::BTreeSet::from_iter(identities).len() as u64
            }
        };
        let mut reached = count();
        while reached < expected {
            reached = eventually("more results", || {
                Some(count()).filter(|now| *now > reached)
            });
        }
    }

    /// As [`Self::assert_exact`], once running nodes have got there.
    pub fn await_exact(&self, ids: Range<u64>) {
        self.await_results(ids.clone());
        for (partition, (totals, _)) in (0..).zip(self.expected(ids.clone())) {
            let sum = |totals: &Totals| totals.values().sum::<i64>();
            let has_all = || sum(&self.totals(partition)) >= sum(&totals);
            eventually("the last orders", || has_all().then_some(()));
        }
        self.assert_exact(ids);
    }
}

pub fn pairs<K: FromSql, V: FromSql>(connection: &pagewake::Connection, sql: &str) -> Vec<(K, V)> {
    let mut statement = connection.prepare(sql).unwrap();
    let rows = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)));
    rows.unwrap().map(Result::unwrap).collect()
}

pub fn in_role(node: &Node, role: Role) -> Vec<u32> {
    let shards = node.status().into_iter().filter(|shard| shard.role == role);
    shards.map(|shard| shard.partition).collect()
}

#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, part: &str) {
    assert!(error.to_string().contains(part), "{error}");
}
