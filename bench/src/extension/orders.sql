-- One warehouse in the manner of TPC-C. The table `item` is filled first, and sets the scale.
-- Money is in cents, and rates are in hundredths of a percent.

CREATE TABLE warehouse (w INTEGER PRIMARY KEY, name, address, tax, ytd);
INSERT INTO warehouse VALUES (1, 'warehouse', hex(randomblob(35)), 1000, 0);

CREATE TABLE district (d INTEGER PRIMARY KEY, name, address, tax, ytd, next_order);
INSERT INTO district
WITH RECURSIVE n (d) AS (SELECT 1 UNION ALL SELECT d + 1 FROM n WHERE d < 10)
SELECT d, 'district', hex(randomblob(35)), d * 150, 0, (SELECT count(*) * 3 / 100 + 1 FROM item) FROM n;

CREATE TABLE stock (i INTEGER PRIMARY KEY, quantity, ytd, orders, info, data);
INSERT INTO stock SELECT i, 10 + i * 7919 % 91, 0, 0, hex(randomblob(120)), hex(randomblob(19)) FROM item;

CREATE TABLE customer (
  d, c, first, last, address, credit, discount, balance, ytd, payments, deliveries, data,
  PRIMARY KEY (d, c)
) WITHOUT ROWID;
INSERT INTO customer
SELECT d, i, hex(randomblob(6)), 'name ' || (i % 1000), hex(randomblob(44)), iif(i % 10, 'GC', 'BC'),
       i * 31 % 5000, 0, 0, 0, 0, hex(randomblob(200))
FROM district, item WHERE i < next_order;
CREATE INDEX customer_by_name ON customer (d, last, first);

CREATE TABLE history (d, c, at, amount, data);
INSERT INTO history SELECT d, c, datetime(), 0, hex(randomblob(9)) FROM customer;

CREATE TABLE orders (d, o, c, at, carrier, lines, PRIMARY KEY (d, o)) WITHOUT ROWID;
INSERT INTO orders
SELECT d, c, c * 7919 % (next_order - 1) + 1, datetime(), iif(c * 10 < next_order * 7, 1, NULL), 5 + c % 11
FROM customer JOIN district USING (d);
CREATE INDEX orders_by_customer ON orders (d, c, o);

CREATE TABLE new_order (d, o, PRIMARY KEY (d, o)) WITHOUT ROWID;
INSERT INTO new_order SELECT d, o FROM orders WHERE carrier IS NULL;

CREATE TABLE order_line (d, o, n, i, delivered, quantity, amount, info, PRIMARY KEY (d, o, n)) WITHOUT ROWID;
INSERT INTO order_line
SELECT d, o, i, (o * 15 + i + d) * 7919 % (SELECT max(i) FROM item) + 1, iif(carrier, at, NULL), 5,
       iif(carrier, 0, 100 + o), hex(randomblob(12))
FROM orders CROSS JOIN item WHERE i <= lines;
