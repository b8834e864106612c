store: s
systems:
  a: { path: a.db, mode: [OPEN_READONLY], timeout: 5 }
  b: { database_url: "postgresql+psycopg2://u:p@127.0.0.1:1/d?sslmode=disable" }
pipes:
  - { name: all, source: { type: tap, system: a, tables: [t] } }
  - name: one
    source: { type: sql, system: b, table: t, updated_column: u, lookback: 3 }
    sink: { type: dataset }
    poll_interval: 1.5
