//! The five transactions of TPC-C, in its proportions and with its skew, on one warehouse and with
//! no pauses. It is not an audited TPC-C.

use anyhow::{Result, ensure};
use fastrand::Rng;
use pagewake::rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior};

pub const ITEMS: u64 = 100_000;
const DISTRICTS: u32 = 10;

/// TPC-C's consistency conditions 1 to 5, and that balances follow payments and deliveries.
const CONDITIONS: [&str; 6] = [
    "SELECT ytd = (SELECT sum(ytd) FROM district) FROM warehouse",
    "SELECT min(next_order - 1 = (SELECT max(o) FROM orders WHERE d = district.d)) FROM district",
    "SELECT min(fits) FROM (SELECT max(o) - min(o) + 1 = count(*) AS fits FROM new_order GROUP BY d)",
    "SELECT sum(lines) = (SELECT count(*) FROM order_line) FROM orders",
    "SELECT count(*) = (SELECT count(*) FROM new_order) FROM orders WHERE carrier IS NULL",
    "SELECT sum(balance + ytd) = (SELECT sum(amount) FROM order_line WHERE delivered NOT NULL) FROM customer",
];

pub fn load(connection: &Connection, items: u64) -> Result<()> {
    Ok(connection.execute_batch(&format!(
        "BEGIN;
         CREATE TABLE item (i INTEGER PRIMARY KEY, name, price, data);
         INSERT INTO item WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {items})
         SELECT i, hex(randomblob(10)), 100 + i * 7919 % 9900, hex(randomblob(19)) FROM n;
         {}
         COMMIT",
        include_str!("orders.sql")
    ))?)
}

pub fn check(connection: &Connection) -> Result<()> {
    for condition in CONDITIONS {
        let holds: bool = connection.query_row(condition, [], |row| row.get(0))?;
        ensure!(holds, "this does not hold: {condition}");
    }
    Ok(())
}

pub fn run(connection: &mut Connection, count: u64, seed: u64) -> Result<()> {
    connection.set_prepared_statement_cache_capacity(64);
    let sizes = "SELECT (SELECT max(i) FROM item), (SELECT max(c) FROM customer WHERE d = 1)";
    let (items, customers) = connection.query_row(sizes, [], |row| row.try_into())?;
    let mut rng = Rng::with_seed(seed);
    for _ in 0..count {
        let kind = rng.u8(..100);
        let txn = connection.transaction_with_behavior(match kind {
            ..92 => TransactionBehavior::Immediate,
            _ => TransactionBehavior::Deferred,
        })?;
        let mut terminal = Terminal {
            db: &txn,
            district: rng.u32(1..=DISTRICTS),
            rng: &mut rng,
            items,
            customers,
        };
        match kind {
            ..45 => terminal.new_order(),
            45..88 => terminal.payment(),
            88..92 => terminal.delivery(),
            92..96 => terminal.order_status(),
            _ => terminal.stock_level(),
        }?;
        // One new order in a hundred names an item that does not exist.
        match kind < 45 && rng.u8(..100) == 0 {
            true => txn.rollback(),
            false => txn.commit(),
        }?;
    }
    Ok(())
}

struct Terminal<'a> {
    db: &'a Connection,
    rng: &'a mut Rng,
    district: u32,
    items: u32,
    customers: u32,
}

impl Terminal<'_> {
    fn change(&self, sql: &str, parameters: impl Params) -> Result<()> {
        let changed = self.db.prepare_cached(sql)?.execute(parameters)?;
        ensure!(changed > 0, "this changed nothing: {sql}");
        Ok(())
    }

    /// The first column of the first row.
    fn number(&self, sql: &str, parameters: impl Params) -> Result<i64> {
        let mut statement = self.db.prepare_cached(sql)?;
        Ok(statement.query_row(parameters, |row| row.get(0))?)
    }

    /// TPC-C's `NURand`.
    fn skewed(&mut self, spread: u32, count: u32) -> u32 {
        (self.rng.u32(..=spread) | self.rng.u32(..count)) % count + 1
    }

    /// Three in five are found by name, as the middle one of their namesakes.
    fn customer(&mut self) -> Result<i64> {
        if self.rng.u8(..5) >= 3 {
            return Ok(self.skewed(1023, self.customers).into());
        }
        let name = format!("name {}", self.skewed(255, self.customers.min(1000)) % 1000);
        self.number(
            "SELECT c FROM customer WHERE d = ?1 AND last = ?2 ORDER BY first
             LIMIT 1 OFFSET (SELECT count(*) / 2 FROM customer WHERE d = ?1 AND last = ?2)",
            (self.district, name),
        )
    }

    fn new_order(&mut self) -> Result<()> {
        let (d, c) = (self.district, self.skewed(1023, self.customers));
        let rates = "SELECT discount, credit, tax FROM customer, warehouse WHERE d = ?1 AND c = ?2";
        self.number(rates, (d, c))?;
        let o = self.number("SELECT next_order, tax FROM district WHERE d = ?1", [d])?;
        self.change(
            "UPDATE district SET next_order = ?2 + 1 WHERE d = ?1",
            (d, o),
        )?;
        let lines = self.rng.u32(5..=15);
        let order = "INSERT INTO orders VALUES (?1, ?2, ?3, datetime(), NULL, ?4)";
        self.change(order, (d, o, c, lines))?;
        self.change("INSERT INTO new_order VALUES (?1, ?2)", (d, o))?;
        for n in 1..=lines {
            let (i, quantity) = (self.skewed(8191, self.items), self.rng.u32(1..=10));
            let price = self.number("SELECT price, name, data FROM item WHERE i = ?1", [i])?;
            self.change(
                "UPDATE stock SET quantity = quantity - ?2 + iif(quantity < ?2 + 10, 91, 0),
                                  ytd = ytd + ?2, orders = orders + 1 WHERE i = ?1",
                (i, quantity),
            )?;
            self.change(
                "INSERT INTO order_line SELECT ?1, ?2, ?3, i, NULL, ?5, ?5 * ?6,
                 substr(info, ?1 * 24 - 23, 24) FROM stock WHERE i = ?4",
                (d, o, n, i, quantity, price),
            )?;
        }
        Ok(())
    }

    fn payment(&mut self) -> Result<()> {
        let (d, c, amount) = (self.district, self.customer()?, self.rng.u32(100..=500_000));
        self.change("UPDATE warehouse SET ytd = ytd + ?1", [amount])?;
        self.change(
            "UPDATE district SET ytd = ytd + ?2 WHERE d = ?1",
            (d, amount),
        )?;
        self.change(
            "UPDATE customer SET balance = balance - ?3, ytd = ytd + ?3, payments = payments + 1,
             data = iif(credit = 'BC', substr(c || ' ' || d || ' ' || ?3 || data, 1, 500), data)
             WHERE d = ?1 AND c = ?2",
            (d, c, amount),
        )?;
        self.change(
            "INSERT INTO history SELECT d, ?2, datetime(), ?3, warehouse.name || ' ' || district.name
             FROM warehouse, district WHERE d = ?1",
            (d, c, amount),
        )
    }

    fn delivery(&mut self) -> Result<()> {
        for d in 1..=DISTRICTS {
            let mut oldest =
                (self.db).prepare_cached("SELECT o FROM new_order WHERE d = ?1 ORDER BY o")?;
            let Some(o) = (oldest.query_row([d], |row| row.get::<_, i64>(0))).optional()? else {
                continue;
            };
            for sql in [
                "DELETE FROM new_order WHERE d = ?1 AND o = ?2",
                "UPDATE orders SET carrier = 1 + o % 10 WHERE d = ?1 AND o = ?2",
                "UPDATE order_line SET delivered = datetime() WHERE d = ?1 AND o = ?2",
                "UPDATE customer SET deliveries = deliveries + 1,
                 balance = balance + (SELECT sum(amount) FROM order_line WHERE d = ?1 AND o = ?2)
                 WHERE d = ?1 AND c = (SELECT c FROM orders WHERE d = ?1 AND o = ?2)",
            ] {
                self.change(sql, (d, o))?;
            }
        }
        Ok(())
    }

    fn order_status(&mut self) -> Result<()> {
        let (d, c) = (self.district, self.customer()?);
        self.number(
            "SELECT balance FROM customer WHERE d = ?1 AND c = ?2",
            (d, c),
        )?;
        let last_order = "SELECT count(i), sum(amount), max(delivered) FROM order_line
                          WHERE d = ?1 AND o = (SELECT max(o) FROM orders WHERE d = ?1 AND c = ?2)";
        self.number(last_order, (d, c)).map(drop)
    }

    fn stock_level(&mut self) -> Result<()> {
        let low = "SELECT count(DISTINCT i) FROM order_line CROSS JOIN stock USING (i)
                   WHERE d = ?1 AND o >= (SELECT next_order - 20 FROM district WHERE d = ?1)
                   AND stock.quantity < ?2";
        let threshold = self.rng.u32(10..=20);
        self.number(low, (self.district, threshold)).map(drop)
    }
}
