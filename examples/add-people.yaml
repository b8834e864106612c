# Adds all the people in a message, or none of them.
#
#   echo '{"people": [{"name": "Ada", "born": "1815-12-10"}]}' | pagewake exec add-people.yaml
store: ./shop
pre_query: CREATE TABLE IF NOT EXISTS people (name TEXT PRIMARY KEY, born DATE, branch TEXT)
sql: INSERT INTO people VALUES ({{ item.name }}, {{ item.born }}, {{ global.branch }})
globals: { branch: north }
type_properties: [{ index: 1, type: DATE }]
batch: true
batch_items: "{{ message.people }}"
rollback_on_error: true
fail_on_error: true
