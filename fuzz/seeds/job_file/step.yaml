database_url: sqlite:///a.db
sql: INSERT INTO t VALUES ({{ item.a }}, {{ global.b }})
globals: { b: 1 }
batch: true
batch_items: "{{ message.rows }}"
type_properties: [{ index: 0, type: VARCHAR, parameter_type: IN }]
