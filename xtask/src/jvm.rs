//! Apache's jars and our Java classes, cached under `target/xtask`, and the JVMs that run them.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::{run, workspace};
use crate::{Deployment, Server};

/// The folder for what xtask keeps between runs.
pub(crate) fn cache() -> Result<PathBuf> {
    let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
    let folder = workspace().join(target).join("xtask");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Waits for a lock between processes, held until the file is dropped.
pub(crate) fn lock(name: &str) -> Result<File> {
    let file = File::create(cache()?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// What it takes to run one RocketMQ version's programs.
#[derive(Clone, Debug)]
pub(crate) struct Jvm {
    deployment: Deployment,
    /// The `java` program.
    program: PathBuf,
    /// Apache's jars and their dependencies.
    pub(crate) class_path: String,
    /// Our classes from `xtask/java`; also the `Confine` agent.
    pub(crate) jar: PathBuf,
}

impl Jvm {
    /// Resolves and compiles, unless that was done before.
    pub(crate) fn prepare(deployment: Deployment) -> Result<Self> {
        // One lock for all versions: Maven's local repository takes one writer at a time.
        let _lock = lock("java")?;
        let sources = workspace().join("xtask/java");
        let class_path = resolve(deployment, &sources.join("pom.xml"))?;
        // An older release only serves, so it needs the agent and none of our client code.
        let jar = if deployment.version() == deployment.server().version() {
            compile(&java_files(&sources)?, "17", &class_path)?
        } else {
            compile(&[sources.join("Confine.java")], "8", &class_path)?
        };
        let program = if deployment == Deployment::V452 { java_8()? } else { "java".into() };
        Ok(Self { deployment, program, class_path, jar })
    }

    /// A `java` command, still without a main class, that writes nowhere but in `home`, knows
    /// its name server (without one RocketMQ asks an outside host) and logs to standard error.
    pub(crate) fn command(&self, home: &Path, name_server: &str, level: &str) -> Result<Command> {
        let conf = home.join("conf");
        fs::create_dir_all(&conf)?;
        // 4.9 insists on one file for each program; 5.x is pointed at the first.
        for name in ["logback", "logback_namesrv", "logback_broker", "logback_tools"] {
            fs::write(conf.join(format!("{name}.xml")), self.logback(level))?;
        }
        let mut command = Command::new(&self.program);
        command.current_dir(home).env("ROCKETMQ_HOME", home).env("NAMESRV_ADDR", name_server);
        command.env("CLASSPATH", format!("{}:{}", self.jar.display(), self.class_path));
        // Java 8 has no modules, and refuses the flag.
        if self.deployment != Deployment::V452 {
            for package in ["java.nio", "jdk.internal.ref", "sun.nio.ch"] {
                command.arg(format!("--add-opens=java.base/{package}=ALL-UNNAMED"));
            }
        }
        command.args(["-XX:-UsePerfData", "-Dfile.encoding=UTF-8"]);
        command.arg("-Djava.net.preferIPv4Stack=true");
        for (name, path) in [
            ("user.home", home),
            ("java.io.tmpdir", home),
            ("tls.config.file", &conf.join("tls.properties")),
            ("logback.configurationFile", &conf.join("logback.xml")),
            ("rmq.logback.configurationFile", &conf.join("logback.xml")),
        ] {
            command.arg(format!("-D{name}={}", path.display()));
        }
        Ok(command)
    }

    fn logback(&self, level: &str) -> String {
        let is_4x = self.deployment.server() == Server::V4;
        let shaded = if is_4x { "" } else { "org.apache.rocketmq.logging." };
        format!(
            r#"<configuration>
  <appender name="console" class="{shaded}ch.qos.logback.core.ConsoleAppender">
    <target>System.err</target>
    <encoder><pattern>%d{{HH:mm:ss.SSS}} %p %c - %m%n</pattern></encoder>
  </appender>
  <root level="{level}"><appender-ref ref="console"/></root>
</configuration>
"#
        )
    }
}

/// Flags that trade peak speed for a short start.
pub(crate) const QUICK_START: [&str; 4] = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
];

/// Installs conda-forge's Java 8, unless that was done before, and returns its `java` program.
fn java_8() -> Result<PathBuf> {
    let folder = cache()?.join("java-8");
    let program = folder.join("bin/java");
    if !program.exists() {
        eprintln!("Installing Java 8 with micromamba");
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--channel=conda-forge", "openjdk=8", "--prefix"]);
        run(micromamba.arg(folder))?;
    }
    Ok(program)
}

fn resolve(deployment: Deployment, pom: &Path) -> Result<String> {
    let version = deployment.version();
    let file = cache()?.join(format!("{version}-{}.classpath", digest(fs::read(pom)?)));
    // The Maven repository may have been emptied since.
    if let Ok(known) = fs::read_to_string(&file)
        && known.split(':').all(|jar| Path::new(jar).is_file())
    {
        return Ok(known);
    }
    eprintln!("Resolving Apache RocketMQ {version} with Maven");
    let mut maven = Command::new("mvn");
    maven.args(["--batch-mode", "--quiet", "dependency:build-classpath", "--file"]).arg(pom);
    maven.arg(format!("-Drocketmq.version={version}"));
    maven.arg(format!("-Dmdep.outputFile={}", file.display()));
    if deployment.server() != Server::V4 {
        maven.arg("-Pproxy");
    }
    run(&mut maven).with_context(|| {
        format!("cannot resolve RocketMQ {version} (it needs Maven and JDK 17 or newer)")
    })?;
    Ok(fs::read_to_string(file)?)
}

fn java_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut sources: Vec<PathBuf> = entries.collect::<Result<_>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "java"));
    sources.sort();
    Ok(sources)
}

fn compile(sources: &[PathBuf], release: &str, class_path: &str) -> Result<PathBuf> {
    let texts: Vec<Vec<u8>> = sources.iter().map(fs::read).collect::<Result<_, _>>()?;
    let jar = cache()?.join(format!("{}.jar", digest((class_path, texts))));
    if jar.exists() {
        return Ok(jar);
    }
    let work = tempfile::tempdir_in(cache()?)?;
    let [classes, manifest, built] = ["classes", "manifest", "jar"].map(|n| work.path().join(n));
    run(Command::new("javac")
        .args(["--release", release, "-encoding", "UTF-8", "-proc:none", "-cp", class_path, "-d"])
        .arg(&classes)
        .args(sources))
    .context("cannot compile xtask/java (it needs JDK 17 or newer)")?;
    fs::write(&manifest, "Premain-Class: Confine\nCan-Redefine-Classes: true\n")?;
    run(Command::new("jar").arg("cfm").args([&built, &manifest]).arg("-C").arg(classes).arg("."))?;
    fs::rename(built, &jar)?;
    Ok(jar)
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
