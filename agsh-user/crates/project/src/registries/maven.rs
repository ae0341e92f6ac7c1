//! Maven's repositories. Gradle's usual one has the same address as Maven's default.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use anyhow::Context as _;
use roxmltree::{Document, Node};

use crate::project::Project;
use crate::registries::manager::{Found, Manager, Registry, Settings, basic, expand, first_url, read_settings};
use crate::state::StateDirectory;
use crate::tool::Tool;

const EMPTY_PROJECT: &str = "<project><modelVersion>4.0.0</modelVersion>\
    <groupId>a</groupId><artifactId>a</artifactId><version>1</version></project>";
/// Parts a mirror's id from what it mirrors, in a registry's name. Maven allows it in no id.
const MIRROR_OF: char = '|';

pub(super) struct Maven;

impl Manager for Maven {
    fn programs(&self) -> &'static [&'static str] {
        &["mvn"]
    }

    fn variables(&self) -> &'static [&'static str] {
        &["MAVEN_"]
    }

    fn files(&self, project: &Project) -> Vec<PathBuf> {
        vec![user_settings(project), "/etc/maven/settings.xml".into()]
    }

    fn ask(&self, project: &Project) -> anyhow::Result<Vec<Found>> {
        let directory = project.config.join("empty/maven");
        StateDirectory::open(&directory)?.write("pom.xml", EMPTY_PROJECT)?;
        // Java takes the home directory from the user's account, and not from HOME.
        let home = format!("-Duser.home={}", text::from_os(&project.home));
        let local = format!("-Dmaven.repo.local={}", text::from_os(&directory));
        let mvn = Tool::find(project, self.programs()).context("mvn is gone")?;
        let log = mvn.output(&["-B", "-o", "-X", &home, &local, "-f", &text::from_os(&directory), "validate"])?;

        let path = user_settings(project);
        let text = Some(read_settings(&path)?).filter(|text| !text.is_empty()).unwrap_or_else(|| "<settings/>".into());
        let settings = Document::parse(&text).ok().with_context(|| format!("{} is not valid XML", path.display()))?;
        let get = |tag: &str, id: &str, key: &str| {
            let mut nodes = settings.descendants().filter(|node| node.has_tag_name(tag));
            Some(expand(project, "env.", child(nodes.find(|node| child(*node, "id") == Some(id))?, key)?))
        };
        // Each list is written as `[ID (URL, …), ID (URL, …)]`.
        let lists = log.lines().filter_map(|line| Some(line.split_once("] Repositories (")?.1.split_once('[')?.1));
        let mut found = Vec::<Found>::new();
        for (id, rest) in lists.flat_map(|list| list.split("), ")).filter_map(|item| item.split_once(" (")) {
            let name = get("mirror", id, "mirrorOf").map_or_else(|| id.into(), |of| format!("{id}{MIRROR_OF}{of}"));
            let login = get("server", id, "username").zip(get("server", id, "password"));
            if found.iter().all(|known| known.registry.name != name) {
                let repository = first_url(rest).and_then(|url| Found::at(&name, url));
                found.extend(repository.map(|it| it.or_with(login.map(|(user, password)| basic(&user, &password)))));
            }
        }
        Ok(found)
    }

    fn settings(&self, registries: &[Registry], _cache: &Path) -> Settings {
        let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
        let mut mirrors = String::new();
        let mut repositories = String::new();
        for Registry { name, url, .. } in registries {
            let (name, url) = (escape(name), escape(url));
            let _ = match name.split_once(MIRROR_OF) {
                Some((id, of)) => {
                    write!(mirrors, "<mirror><id>{id}</id><url>{url}</url><mirrorOf>{of}</mirrorOf></mirror>")
                }
                None => write!(repositories, "<repository><id>{name}</id><url>{url}</url></repository>"),
            };
        }
        let for_plugins = repositories.replace("repository>", "pluginRepository>");
        let file = format!(
            "<settings><mirrors>{mirrors}</mirrors>\
             <profiles><profile><id>agsh</id><repositories>{repositories}</repositories>\
             <pluginRepositories>{for_plugins}</pluginRepositories></profile></profiles>\
             <activeProfiles><activeProfile>agsh</activeProfile></activeProfiles></settings>\n"
        );
        Settings { files: [("java/.m2/settings.xml".into(), file)].into(), ..Settings::default() }
    }
}

fn user_settings(project: &Project) -> PathBuf {
    project.home.join(".m2/settings.xml")
}

fn child<'a>(node: Node<'a, '_>, tag: &str) -> Option<&'a str> {
    Some(node.children().find(|child| child.has_tag_name(tag))?.text()?.trim())
}
