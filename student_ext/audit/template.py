"""The report's page, as a Jinja template. Every value in it is escaped."""

TEMPLATE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Label audit</title>
<style>
:root { color-scheme: light dark; --line: #8884; --dim: #666; --bad: #b3401f; --good: #14683c }
@media (prefers-color-scheme: dark) { :root { --dim: #aaa; --bad: #f2967a; --good: #74d3a0 } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2rem 0 0 }
p, small, dt { color: var(--dim) }
p { margin: .3rem 0 .8rem }
td, dd, small { overflow-wrap: anywhere }
.tables { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr));
          gap: 0 2.5rem }
.scroll { max-height: 24rem; overflow: auto }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .5rem; border-bottom: 1px solid var(--line); text-align: left }
th { position: sticky; top: 0; background: Canvas }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.bar { display: inline-block; width: 4rem; height: .6rem; margin-left: .5rem;
       background: linear-gradient(to right, var(--bad) var(--share), var(--line) 0) }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); gap: .8rem }
figure { margin: 0; border: 1px solid var(--line); border-radius: 6px; overflow: hidden }
figure img, .none { display: grid; place-items: center; width: 100%; aspect-ratio: 1;
                    object-fit: contain; background: #8882 }
figcaption { padding: .4rem .5rem; font-size: .85rem }
dl { display: flex; flex-wrap: wrap; gap: 0 .4rem; margin: 0 }
dd { margin: 0; font-weight: 600 }
.given { color: var(--bad) }
.suggested { color: var(--good) }
</style>
</head>
<body>
<h1>{{ summary }}</h1>
<p>These are a model's estimates: look before you change a label.
Every sample is in <code>{{ table }}</code>, worst first.</p>

<div class="tables">
<section id="classes">
<h2>Estimated noise by class</h2>
<p>The share of each given label that is flagged
{%- if class_count > classes|length %}
, for the {{ classes|length }} noisiest of {{ class_count|number }} classes
{%- endif %}.</p>
<div class="scroll" tabindex="0"><table>
<thead><tr><th>Class<th class="number">Samples<th class="number">Flagged<th class="number">Noise
<tbody>
{% for class in classes %}
<tr><td>{{ class.name }}</td><td class="number">{{ class.size|number }}</td>
<td class="number">{{ class.flagged|number }}</td>
{% set percent = "%.1f%%"|format(100 * class.share) %}
<td class="number">{{ percent }}<span class="bar" style="--share: {{ percent }}"></span></td></tr>
{% endfor %}
</table></div>
</section>
{% if flagged %}
<section id="pairs">
<h2>Most confused pairs</h2>
<p>The commonest changes that the audit suggests.</p>
<div class="scroll" tabindex="0"><table>
<thead><tr><th>Given<th>Suggested<th class="number">Samples
<tbody>
{% for pair in pairs %}
<tr><td class="given">{{ pair.given }}</td><td class="suggested">{{ pair.suggested }}</td>
<td class="number">{{ pair.count|number }}</td></tr>
{% endfor %}
</table></div>
</section>
{% endif %}
</div>

{% if flagged %}
<section id="suspects">
<h2>Suspect samples</h2>
<p>{% if flagged > suspects|length %}The worst {{ suspects|length }} of {{ flagged|number }}.
{% else %}Worst first.
{% endif %}
Quality runs from 0 to 1; below 0.5, another class fits better than the given one.</p>
<div class="cards">
{% for sample in suspects %}
<figure>
{% if sample.picture %}<img src="{{ sample.picture }}" alt="Sample {{ sample.id }}">
{% elif pictures %}<div class="none">unreadable</div>
{% endif %}
<figcaption>
<dl><dt>given</dt><dd class="given">{{ sample.given }}</dd></dl>
<dl><dt>suggested</dt><dd class="suggested">{{ sample.suggested }}</dd></dl>
<small>quality {{ "%.2f"|format(sample.quality) }}<br>
id <span class="id">{{ sample.id }}</span></small>
</figcaption>
</figure>
{% endfor %}
</div>
</section>
{% endif %}
</body>
</html>
"""
