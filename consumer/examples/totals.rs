use pagewake_consumer::{BoxError, Consumer};

#[derive(serde::Deserialize)]
struct Order {
    item: String,
    count: i64,
}

fn main() -> Result<(), BoxError> {
    let consumer = Consumer::new("totals", std::env::var("ORDERS")?) // nats://HOST:4222/ORDERS
        .partitions(4, "orders.{partition}")
        .schema("CREATE TABLE IF NOT EXISTS totals (item TEXT PRIMARY KEY, sold INTEGER)");
    Ok(consumer.run(|txn, message| {
        let Order { item, count } = serde_json::from_slice(message.value())?;
        let add = "INSERT INTO totals VALUES (?1, ?2)
                   ON CONFLICT DO UPDATE SET sold = sold + ?2 RETURNING sold";
        let sold: i64 = txn.query_row(add, (&item, count), |row| row.get(0))?;
        Ok(txn.emit("sold.items", format!("{item} {sold}"))?) // published after the commit
    })?)
}
