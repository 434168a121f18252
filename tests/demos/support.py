import json

from demos.server.hosting import Hosting
from demos.state.settings import Settings
from demos.views import SECTIONS

LOCAL, PUBLIC = Hosting(), Hosting(public=True)
NASTY = "<script>window.hacked=1</script> ${1+1} </b> =1+1 <img src=x onerror=window.hacked=1> {{7*7}}"


def shown(section, hosting=LOCAL, **settings):
    """The panel that a visitor is left with."""
    *_, value = SECTIONS[section].panels(Settings(**settings), hosting)
    return json.loads(value)


def problem(section, hosting=LOCAL, **settings):
    html = shown(section, hosting, **settings)["html"]
    assert 'class="problem"' in html and "server&#39;s log" not in html, html
    return html
