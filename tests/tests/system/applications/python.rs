//! The wheel, by itself and under Django and SQLAlchemy.

use std::sync::LazyLock;

use pagewake_tests::network::cache;

use super::project::{Project, example, pack};
use super::traffic::lose_a_node_amid_writes;

static WHEEL: LazyLock<String> = LazyLock::new(|| pack("wheel"));

/// Debian's Python has `load_extension`. The one on `PATH` may not, as pyenv's does not.
const PYTHONS: [&str; 2] = ["/usr/bin/python3", "python3"];

/// A fresh virtual environment with the wheel and these packages.
fn install(python: &str, packages: &str) -> Project {
    let project = Project::new("venv/bin".as_ref());
    let mut shell = project.shell(&format!(
        r#"cd .. && {python} -m venv --without-pip venv
        "$CACHE"/wheel-tools/bin/pip --python venv/bin/python install --no-compile \
            --no-index --find-links "$CACHE"/python-frameworks "$WHEEL" {packages}"#
    ));
    let output = shell
        .env("CACHE", cache())
        .env("WHEEL", &*WHEEL)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    project
}

#[test]
fn the_wheel_connects_and_names_causes() {
    for python in PYTHONS {
        let project = install(python, "");
        project.copy_example("python", "orders.py");
        assert_eq!(project.run("python orders.py"), "[('tea',)]\n");
        assert_eq!(
            project.run("pagewake sql shop 'SELECT * FROM orders'"),
            "tea\n"
        );
        project.run(r#"python "$TESTS"/checks.py plain"#);
    }
}

#[test]
fn django_under_gunicorn_keeps_every_write_that_got_a_200() {
    const SERVE: &str = "gunicorn --workers 4 --preload --max-requests 50 shop.wsgi";
    let mut project = install("python3", "django gunicorn");
    project.run(&example("django", "django-admin"));
    project.append("shop/settings.py", &example("django", "# shop/settings.py"));
    project.copy_example("django", "orders/models.py");
    project.copy_example("django", "shop/urls.py");
    project.run(&example("django", "python manage.py makemigrations"));

    // Every worker then inherits an open connection.
    let query = "from orders.models import Order\nOrder.objects.count()\n";
    project.append("shop/wsgi.py", query);
    // Django copies the whole table to add this. The workers must start with the old model.
    let field = "    note = models.TextField(db_default='none', db_index=True)";
    let migrate = format!(
        "echo \"{field}\" >>orders/models.py
        python manage.py makemigrations orders
        python manage.py migrate"
    );
    let printed = lose_a_node_amid_writes(&mut project, &example("django", SERVE), &migrate);
    assert!(printed.contains("Autorestarting worker"), "{printed}");

    let notes = "pagewake sql store 'SELECT DISTINCT note FROM orders_order'";
    assert_eq!(project.run(notes), "none\n");
    project.run(r#"python "$TESTS"/checks.py under_django"#);
}

#[test]
fn sqlalchemy_loses_no_update_and_names_causes() {
    let project = install("python3", "sqlalchemy");
    project.copy_example("sqlalchemy", "database.py");
    project.copy_example("sqlalchemy", "sell.py");
    project.run("seq 4 | xargs -P4 -n1 python sell.py");
    assert_eq!(project.run("python sell.py"), "5\n");
    project.run(r#"python "$TESTS"/checks.py under_sqlalchemy"#);
}
